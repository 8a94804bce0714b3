"""Build BERT's WordPiece tokenizer from a vocab.txt, whose line numbers are the ids."""

import re
import unicodedata
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from rampbert.utils.filesystem import read_json

WORDPIECE_CLASSES = re.compile(r"(Bert|DistilBert|Electra)Tokenizer(Fast)?")
CONTROL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def read_vocab_file(path: Path, settings: dict[str, Any], cased: bool | None) -> Tokenizer:
    """Build the tokenizer. Options set by neither `cased` nor `settings` (tokenizer_config.json) are inferred."""
    lines = path.read_text(encoding="utf-8-sig").strip("\n").split("\n")
    vocabulary = {line.strip(" \t"): index for index, line in enumerate(lines)}
    if "[UNK]" not in vocabulary:
        raise ValueError("a WordPiece vocabulary must have one token per line, including [UNK]")
    characters = "".join(token for token in vocabulary if not re.fullmatch(r"[\[<].+[]>]", token))
    has_marks = any(unicodedata.category(character) == "Mn" for character in unicodedata.normalize("NFD", characters))
    lowercase = settings.get("do_lower_case", characters == characters.lower()) if cased is None else not cased
    strip_accents = settings.get("strip_accents")

    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=lowercase and not has_marks if strip_accents is None else strip_accents,
        lowercase=lowercase,
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    tokenizer.add_special_tokens([token for token in CONTROL_TOKENS if token in vocabulary])

    added_path = path.with_name("added_tokens.json")
    added = {index: {"content": text} for text, index in (read_json(added_path) if added_path.exists() else {}).items()}
    added |= {int(index): token for index, token in settings.get("added_tokens_decoder", {}).items()}
    tokenizer.add_tokens([AddedToken(**added[index]) for index in sorted(added)])
    return tokenizer
