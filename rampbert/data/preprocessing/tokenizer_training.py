"""Train a tokenizer on a bounded sample of the sources. The same text always gives the same tokenizer."""

import heapq
import json
import unicodedata
import zlib
from collections import Counter
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from tqdm import tqdm

from rampbert.config import DataConfig
from rampbert.data.preprocessing.documents import read_document_chunks
from rampbert.data.preprocessing.sources import Source
from rampbert.data.tokenizer import DEFAULT_SPECIAL_TOKENS, set_cls_sep_template
from rampbert.utils.errors import UserError

SAMPLE_BYTES = 1 << 25
SCAN_BYTES = 1 << 31
CHUNK_OVERHEAD_BYTES = 32  # so that very short documents cannot exhaust memory through per-object overhead
MIN_PAIR_COUNT = 2  # otherwise a large vocabulary would memorize a small corpus, one token for each rare word
MIN_BYTE_LEVEL_VOCAB_SIZE = 256 + len(DEFAULT_SPECIAL_TOKENS)
# Longer words are split before a letter: both algorithms are superlinear in a word's length.
MAX_WORD_LETTERS = 100
MAX_MARKS_PER_LETTER = 8
_MARKS = rf"[\p{{M}}\u200c\u200d]{{0,{MAX_MARKS_PER_LETTER}}}"  # combining marks and joiners
_REPEAT = f"{{1,{MAX_WORD_LETTERS}}}"
# A word, a number or a run of symbols, each with the space before it; or whitespace. Unlike GPT-2's pattern, it keeps
# marks with their letters, without which no merge could cross a vowel sign in Hindi or Thai.
_WORD_PATTERN = "|".join(
    [
        rf"[ '’]?(?:\p{{L}}{_MARKS}){_REPEAT}",
        rf" ?(?:\p{{N}}{_MARKS}){_REPEAT}",
        rf" ?[^\s\p{{L}}\p{{N}}]{_REPEAT}",
        rf"\s{_REPEAT}(?!\S)",
        rf"\s{_REPEAT}",
    ]
)


def _create_split_config(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


# In tokenizer.json's format, so that batch_tokenizer.py can recognize them in a loaded tokenizer.
BYTE_LEVEL_PRE_TOKENIZER = {
    "type": "Sequence",
    "pretokenizers": [
        _create_split_config(_WORD_PATTERN),
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False},
    ],
}
WORDPIECE_PRE_TOKENIZER = {
    "type": "Sequence",
    "pretokenizers": [{"type": "BertPreTokenizer"}, _create_split_config(f"(?:.{_MARKS}){_REPEAT}")],
}


def sample_text(sources: list[Source], config: DataConfig, max_bytes: int = SAMPLE_BYTES) -> list[str]:
    """Sample training chunks uniformly in one pass: those with the smallest hashes among SCAN_BYTES of text."""
    heap: list[tuple[int, bytes]] = []
    sample_bytes, total_bytes = 0, sum(source.size or SCAN_BYTES for source in sources)
    for source in tqdm(sources, desc="sampling for the tokenizer", unit="file", disable=None, leave=False):
        scan_budget = SCAN_BYTES * (source.size or SCAN_BYTES) / total_bytes
        for chunk in read_document_chunks(source, config):
            if chunk.split == "train":
                heapq.heappush(heap, (zlib.crc32(chunk.digest), chunk.text))
                sample_bytes += len(chunk.text) + CHUNK_OVERHEAD_BYTES
                while sample_bytes > max_bytes:
                    sample_bytes -= len(heapq.heappop(heap)[1]) + CHUNK_OVERHEAD_BYTES
            if (scan_budget := scan_budget - len(chunk.text)) < 0:
                break
    if not any(text for _, text in heap):
        raise UserError(f"{', '.join(config.sources)}: no text in the train split to train a tokenizer on")
    return [text.decode() for _, text in heap]


def train_tokenizer(
    texts: list[str], vocab_size: int, tokenizer_type: str | None = None, cased: bool | None = None
) -> Tokenizer:
    """Train at most `vocab_size` tokens: byte-level BPE (cased by default), or "wordpiece" (uncased by default)."""
    train, is_cased_by_default = (_train_wordpiece, False) if tokenizer_type == "wordpiece" else (_train_bpe, True)
    tokenizer = train(texts, vocab_size, is_cased_by_default if cased is None else cased)
    set_cls_sep_template(tokenizer)
    return tokenizer


def check_vocab_size(config: DataConfig) -> None:
    """Raise UserError if `config.vocab_size` is too small for the byte alphabet."""
    if config.tokenizer_type != "wordpiece" and config.vocab_size < MIN_BYTE_LEVEL_VOCAB_SIZE:
        raise UserError(
            f"byte-level BPE needs a data.vocab_size of at least {MIN_BYTE_LEVEL_VOCAB_SIZE}, not {config.vocab_size}; "
            "data.tokenizer_type=wordpiece allows fewer"
        )


def _create_tokenizer(model: models.Model, pre_tokenizer: dict[str, Any]) -> Tokenizer:
    return Tokenizer.from_str(json.dumps(json.loads(Tokenizer(model).to_str()) | {"pre_tokenizer": pre_tokenizer}))


def _train_bpe(texts: list[str], vocab_size: int, cased: bool) -> Tokenizer:
    tokenizer = _create_tokenizer(models.BPE(), BYTE_LEVEL_PRE_TOKENIZER)
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), *[normalizers.Lowercase()] * (not cased)])
    tokenizer.decoder = decoders.ByteLevel()
    # A word's token includes the space before it, so [MASK] must consume that space too.
    special_tokens = [AddedToken(name, lstrip=name == "[MASK]", special=True) for name in DEFAULT_SPECIAL_TOKENS]
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=special_tokens,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        min_frequency=MIN_PAIR_COUNT,
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def _train_wordpiece(texts: list[str], vocab_size: int, cased: bool) -> Tokenizer:
    model = models.WordPiece(unk_token="[UNK]", max_input_chars_per_word=MAX_WORD_LETTERS * (1 + MAX_MARKS_PER_LETTER))
    tokenizer = _create_tokenizer(model, WORDPIECE_PRE_TOKENIZER)
    bert_normalizer = normalizers.BertNormalizer(lowercase=not cased, strip_accents=False)
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), bert_normalizer])
    tokenizer.decoder = decoders.WordPiece()

    # The trainer assigns ids to ## letters in hash-map order and breaks ties by id, so it is nondeterministic
    # unless those ids are assigned beforehand.
    alphabet = _select_alphabet(tokenizer, texts, limit=(vocab_size - len(DEFAULT_SPECIAL_TOKENS)) // 3)
    continuation_tokens = [f"##{letter}" for letter in alphabet if len(_split_words(tokenizer, f"a{letter}")) == 1]
    trainer = trainers.WordPieceTrainer(
        vocab_size=vocab_size,
        special_tokens=DEFAULT_SPECIAL_TOKENS + continuation_tokens,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        min_frequency=MIN_PAIR_COUNT,
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer_json = json.loads(tokenizer.to_str())
    added_tokens = [token for token in tokenizer_json["added_tokens"] if token["content"] in DEFAULT_SPECIAL_TOKENS]
    return Tokenizer.from_str(json.dumps(tokenizer_json | {"added_tokens": added_tokens}))


def _split_words(tokenizer: Tokenizer, text: str) -> list[str]:
    return [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(tokenizer.normalizer.normalize_str(text))]


def _select_alphabet(tokenizer: Tokenizer, texts: list[str], limit: int) -> list[str]:
    """Return the `limit` most frequent characters after normalization."""
    codepoint_counts = np.zeros(0x110000, np.int64)
    for start in range(0, len(texts), 64):
        text = unicodedata.normalize("NFC", "\n".join(texts[start : start + 64]))
        np.add.at(codepoint_counts, np.frombuffer(text.encode("utf-32-le"), "<u4"), 1)
    counts: Counter[str] = Counter()
    for codepoint in np.flatnonzero(codepoint_counts):
        for letter in "".join(_split_words(tokenizer, chr(codepoint))):
            counts[letter] += int(codepoint_counts[codepoint])
    return sorted(sorted(counts, key=lambda letter: (-counts[letter], letter))[:limit])
