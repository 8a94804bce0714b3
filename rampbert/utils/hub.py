"""Tell local paths from Hugging Face Hub names, and download a model's files."""

import difflib
import os
import re
from functools import cache
from pathlib import Path

from rampbert.utils.errors import UserError
from rampbert.utils.filesystem import PathLike


class DownloadError(UserError):
    """The Hub did not return a file."""


def is_hub_name(source: PathLike) -> bool:
    """False for an existing path. Raises for a missing path, so that a mistyped one is never sent to the Hub."""
    path = Path(source).expanduser()
    if path.exists():
        return False
    is_valid_name = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source)
    if not is_valid_name or path.suffix.lower() in (".json", ".txt") or path.is_symlink():
        raise UserError(f"{source}: no such file or directory")
    if len(path.parts) > 1 and path.parent.is_dir():
        raise UserError(f"{source}: no such file or directory ({path.parent} is local, so the Hub was not queried)")
    if len(path.parts) == 1 and (similar := difflib.get_close_matches(path.name, os.listdir(), 1, 0.8)):
        raise UserError(f"{source}: no such file or directory; did you mean {similar[0]}, or OWNER/NAME on the Hub?")
    return True


def resolve_local_or_hub_path(source: PathLike, filename: str) -> Path:
    """Return the local path; or download `filename` from the Hub model, and return the directory that holds it."""
    return download_file(str(source), filename).parent if is_hub_name(source) else Path(source).expanduser()


@cache
def download_file(model_name: str, filename: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model_name, filename))
    except Exception as error:  # network errors and the Hub's own share no base class
        reason = f"{filename}: {type(error).__name__}"
        raise DownloadError(f"{model_name}: no such file or directory, and no Hub download ({reason})") from None


def is_downloaded_model(source: str) -> bool:
    """Whether `source` names a Hub model in the local cache, as opposed to a path that may no longer exist."""
    from huggingface_hub import try_to_load_from_cache

    try:
        return is_hub_name(source) and isinstance(try_to_load_from_cache(source, "config.json"), str)
    except ValueError:  # not a valid Hub name
        return False
