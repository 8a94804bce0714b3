"""Expand the files, directories and globs that a user names. An unreadable directory is an error, never skipped."""

import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from rampbert.utils.errors import UserError
from rampbert.utils.filesystem import PathLike

type Paths = PathLike | Iterable[PathLike]
_WILDCARD = re.compile(r"[*?[]")


def to_paths(paths: Paths) -> list[Path]:
    """Normalize one path or several to a list, with `~` expanded."""
    return [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def to_path_strings(paths: Paths) -> list[str]:
    """As `to_paths`, but as strings."""
    return list(map(str, to_paths(paths)))


@dataclass
class FileFinder:
    """Finds files in natural sort order, and records each excluded path in `skipped`, with the reason.

    `get_skip_reason` applies to what a wildcard or a directory search finds, never to a path that is named in full.
    """

    get_skip_reason: Callable[[Path], str | None] = lambda path: None
    skipped: dict[Path, str] = field(default_factory=dict)

    def expand(self, path: Path) -> list[Path]:
        """The path itself if it exists, and otherwise its matches as a glob."""
        if path.exists():
            return [path]
        _reject_symlink_loop(path)
        matches = [Path()]
        for index, component in enumerate(path.parts, start=1):
            is_last = index == len(path.parts)
            matches = [match for parent in matches for match in self._match_component(parent, component, is_last)]
        if not matches:
            raise UserError(f"{path}: no such file or directory")
        return sorted(matches, key=_get_natural_sort_key)

    def list_files(self, directory: Path) -> list[Path]:
        """Every file below `directory`, at any depth."""
        return sorted((path for path in self._walk(directory) if not path.is_dir()), key=_get_natural_sort_key)

    def _match_component(self, parent: Path, component: str, is_last: bool) -> list[Path]:
        if not parent.is_dir():
            return []
        if component == "**":
            return [parent, *(path for path in self._walk(parent) if is_last or path.is_dir())]
        if _WILDCARD.search(component):
            return self._list_directory(parent, component)
        return [parent / component] if (parent / component).exists() else []

    def _walk(self, directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
        if (real_directory := directory.resolve()) in ancestors:
            raise UserError(f"{directory} is a symlink loop: it leads back to {real_directory}")
        for path in self._list_directory(directory, "*"):
            yield path
            if path.is_dir():
                yield from self._walk(path, (*ancestors, real_directory))

    def _list_directory(self, directory: Path, pattern: str) -> list[Path]:
        try:
            paths = [path for path in directory.iterdir() if fnmatchcase(path.name, pattern)]
        except OSError as error:
            raise UserError(f"cannot read the directory {directory}: {error.strerror}") from None
        for path in paths:
            is_hidden = path.name.startswith(".") and not pattern.startswith(".")
            if reason := "hidden" if is_hidden else self.get_skip_reason(path):
                self.skipped[path] = reason
            elif path.is_symlink():
                _reject_symlink_loop(path)
        return [path for path in paths if path not in self.skipped]


def find_files(path: Path, predicate: Callable[[Path], bool]) -> list[Path]:
    """Expand `path` to files. `predicate` filters those found in a directory, not those named or matched by a glob."""
    finder = FileFinder()
    return [
        file
        for match in finder.expand(path)
        for file in (filter(predicate, finder.list_files(match)) if match.is_dir() else [match])
    ]


def get_search_root(path: Path) -> Path:
    """An existing path itself; or the components of a glob before its first wildcard."""
    while not path.exists() and _WILDCARD.search(str(path)):
        path = path.parent
    return path


def _reject_symlink_loop(path: Path) -> None:
    try:
        path.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise UserError(f"{path} is a symlink loop") from None


def _get_natural_sort_key(path: Path) -> list[int | str]:
    """Sorts part2 before part10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", str(path)))]
