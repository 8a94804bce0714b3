"""Load a tokenizer, and find its special tokens."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from tokenizers import AddedToken, Tokenizer, processors

from rampbert.data.vocab_file import WORDPIECE_CLASSES, read_vocab_file
from rampbert.utils.errors import UserError
from rampbert.utils.filesystem import PathLike, compute_json_hash, read_json
from rampbert.utils.hub import DownloadError, download_file, resolve_local_or_hub_path
from rampbert.utils.run_layout import RunLayout

# The known spellings of each special token, by role. Tokenizers trained here use the first, with ids 0 to 4.
SPECIAL_TOKEN_NAMES = {
    "pad": ("[PAD]", "<pad>", "<|padding|>"),
    "unk": ("[UNK]", "<unk>"),
    "cls": ("[CLS]", "<s>", "<bos>", "<|begin_of_text|>", "<|endoftext|>"),
    "sep": ("[SEP]", "</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>"),
    "mask": ("[MASK]", "<mask>"),
}
REQUIRED_ROLES = ("mask", "pad", "cls", "sep")
DEFAULT_SPECIAL_TOKENS = [names[0] for names in SPECIAL_TOKEN_NAMES.values()]


@dataclass(frozen=True)
class SpecialIds:
    """The ids of a tokenizer's special tokens. The five named ones are the control tokens."""

    mask: int
    pad: int
    cls: int
    sep: int
    unk: int | None
    all_special_ids: frozenset[int]  # includes user-defined ones; never masked, and never a random replacement

    @property
    def control_ids(self) -> set[int]:
        """The ids of the control tokens that the tokenizer has."""
        return {index for index in (self.mask, self.pad, self.cls, self.sep, self.unk) if index is not None}

    @classmethod
    def from_tokenizer(cls, tokenizer: Tokenizer) -> Self:
        """Look up the ids. Raise UserError if a required special token is missing."""
        tokens = find_special_tokens(tokenizer)
        ids: dict[str, Any] = {role: tokenizer.token_to_id(token) for role, token in tokens.items()}
        if missing := [role for role in REQUIRED_ROLES if role not in ids]:
            raise UserError(f"the tokenizer has no {missing[0]} token; load_tokenizer adds one")
        added_ids = {index for index, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        all_special_ids = frozenset(added_ids | set(ids.values()))
        return cls(ids["mask"], ids["pad"], ids["cls"], ids["sep"], ids.get("unk"), all_special_ids)


def find_special_tokens(tokenizer: Tokenizer) -> dict[str, str]:
    """Return the string of each special token that the tokenizer has, by role."""
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special}
    matches = {
        role: [name for name in names if name in added] or [n for n in names if tokenizer.token_to_id(n) is not None]
        for role, names in SPECIAL_TOKEN_NAMES.items()
    }
    return {role: names[0] for role, names in matches.items() if names}


def load_tokenizer(source: PathLike, cased: bool | None = None) -> Tokenizer:
    """Load a tokenizer from a tokenizer.json, a vocab.txt, a directory (prepared, run or model) or a Hub name.

    Saved truncation and padding are disabled, and missing special tokens are added after the last id. `cased` sets
    the case of a vocab.txt, and must agree with any other tokenizer.
    """
    path = resolve_tokenizer_path(source)
    try:
        tokenizer = _read_tokenizer(path, cased)
    except Exception as error:  # the library raises bare Exceptions
        raise UserError(f"cannot read the tokenizer {path}: {error}") from None
    is_cased = tokenizer.normalizer is None or "A" in tokenizer.normalizer.normalize_str("A")
    if cased is not None and cased != is_cased:
        raise UserError(f"data.cased is {cased}, but the tokenizer {source} {'keeps' if is_cased else 'drops'} case")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    existing = find_special_tokens(tokenizer)
    if missing := [SPECIAL_TOKEN_NAMES[role][0] for role in REQUIRED_ROLES if role not in existing]:
        tokenizer.add_special_tokens([AddedToken(name, lstrip=name == "[MASK]", special=True) for name in missing])
    special_ids = SpecialIds.from_tokenizer(tokenizer)
    if tokenizer.encode("").ids != [special_ids.cls, special_ids.sep]:
        set_cls_sep_template(tokenizer)
    return tokenizer


def resolve_tokenizer_path(source: PathLike) -> Path:
    """Return the file that defines the tokenizer, downloading it if `source` is a Hub name."""
    try:
        path = resolve_local_or_hub_path(source, "tokenizer.json")
    except DownloadError:
        path = download_file(str(source), "vocab.txt").parent
        for filename in ("tokenizer_config.json", "added_tokens.json"):
            with suppress(DownloadError):
                download_file(str(source), filename)
    if not path.is_dir():
        return path
    directory = next(filter(Path.is_dir, [RunLayout(path).final_directory, path]))
    candidates = [directory / name for name in ("tokenizer.json", "vocab.txt", "vocab.json")]
    return next(filter(Path.exists, candidates), candidates[0])


def _read_tokenizer(path: Path, cased: bool | None) -> Tokenizer:
    if path.suffix.lower() != ".txt" and path.name != "vocab.json":
        return Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    settings_path = path.with_name("tokenizer_config.json")
    settings = read_json(settings_path) if settings_path.exists() else {}
    if path.name != "vocab.json" and WORDPIECE_CLASSES.fullmatch(settings.get("tokenizer_class") or "BertTokenizer"):
        return read_vocab_file(path, settings, cased)
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(path.parent, trust_remote_code=False).backend_tokenizer


def copy_for_user_text(tokenizer: Tokenizer, match_added_tokens: bool = True) -> Tokenizer:
    """Return a copy that encodes the five control tokens as plain text.

    With `match_added_tokens`, other special tokens map to their ids, as at inference.
    """
    tokenizer_json, control_ids = json.loads(tokenizer.to_str()), SpecialIds.from_tokenizer(tokenizer).control_ids
    for token in tokenizer_json["added_tokens"] if match_added_tokens else ():
        token["special"] = token["id"] in control_ids
    copy = Tokenizer.from_str(json.dumps(tokenizer_json))
    copy.encode_special_tokens = True
    return copy


def check_unknown_fraction(fraction: float, data_name: str, tokenizer_name: str, limit: float) -> None:
    """Raise UserError if the `fraction` of the data that is [UNK] exceeds `limit`."""
    if fraction > limit:
        raise UserError(
            f"{fraction:.0%} of {data_name} is [UNK] or dropped with the tokenizer {tokenizer_name}; use one that "
            f"covers this text, as the default byte-level BPE does, or raise data.max_unknown_fraction ({limit:g})"
        )


def get_shard_dtype(tokenizer: Tokenizer) -> np.dtype[Any]:
    """Return uint16 if all ids fit in it, else uint32."""
    return np.dtype("<u2" if get_vocab_size(tokenizer) <= 1 << 16 else "<u4")


def set_cls_sep_template(tokenizer: Tokenizer) -> None:
    """Set the post-processor to wrap every input in [CLS] and [SEP], like the training sequences."""
    cls, sep = (find_special_tokens(tokenizer)[role] for role in ("cls", "sep"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[cls, "$A", sep],
        pair=[cls, "$A", sep, "$B:1", f"{sep}:1"],
        special_tokens=[(name, tokenizer.token_to_id(name)) for name in sorted({cls, sep})],
    )


def get_vocab_size(tokenizer: Tokenizer) -> int:
    """Return the largest id plus one, which exceeds the token count if the ids have gaps."""
    return max(tokenizer.get_vocab().values()) + 1


def is_same_tokenizer(tokenizer: Tokenizer, tokenizer_json: bytes) -> bool:
    """Whether `tokenizer_json` has the vocabulary and the processing steps of `tokenizer`."""

    def describe_tokenizer(candidate: Tokenizer) -> list[Any]:
        steps = candidate.normalizer, candidate.pre_tokenizer, candidate.post_processor
        return [candidate.get_vocab(), *(None if step is None else json.loads(step.__getstate__()) for step in steps)]

    other = Tokenizer.from_str(tokenizer_json.decode("utf-8-sig"))
    return describe_tokenizer(tokenizer) == describe_tokenizer(other)


def compute_tokenizer_fingerprint(tokenizer: Tokenizer) -> str:
    """Hash the token-to-id mapping."""
    return compute_json_hash(tokenizer.get_vocab())
