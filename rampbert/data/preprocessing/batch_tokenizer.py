"""Batch tokenization with a word cache: the same ids as the tokenizer's own, several times faster.

If no token can cross a word boundary, each unique word is tokenized only once. Arrow finds the unique words and
gathers their ids without holding the GIL.
"""

import json
import string
from importlib.util import find_spec
from itertools import chain, pairwise

import numpy as np
from tokenizers import Tokenizer

from rampbert.data.preprocessing.tokenizer_training import BYTE_LEVEL_PRE_TOKENIZER, WORDPIECE_PRE_TOKENIZER
from rampbert.data.tokenizer import SpecialIds, copy_for_user_text, get_shard_dtype, get_vocab_size

MAX_CACHED_WORDS = 1 << 20
MAX_CACHED_WORD_BYTES = 48
WORD_LOCAL_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFC", "NFD", "StripAccents"}


def _build_boundary_table() -> np.ndarray:
    """Return a flattened [next byte, current byte] table: true if no token of a supported tokenizer spans the pair."""
    may_end_whitespace = [*range(33), *(chr(code).encode()[-1] for code in range(0x3001) if chr(code).isspace())]
    table = np.zeros((256, 256), bool)
    table[list(b" \n")] = ~np.isin(np.arange(256), may_end_whitespace)
    table[np.ix_(list(b',.;:!?)"'), list((string.ascii_letters + string.digits).encode()))] = True
    return table.ravel()


_IS_WORD_BOUNDARY = _build_boundary_table()


def _find_word_boundaries(text: bytes) -> np.ndarray:
    """Return [len(text) - 1]: whether a word starts between each pair of adjacent bytes."""
    pairs: np.ndarray = np.ndarray(max(0, len(text) - 1), "<u2", text, strides=(1,))
    return _IS_WORD_BOUNDARY[pairs]


class CachingTokenizer:
    """Maps UTF-8 texts to their token ids, serialized as arrays of `dtype`. Thread-safe."""

    def __init__(self, tokenizer: Tokenizer, match_added_tokens: bool = True) -> None:
        self.tokenizer = copy_for_user_text(tokenizer, match_added_tokens)
        self.dtype = get_shard_dtype(tokenizer)
        self.use_word_cache = _supports_word_cache(tokenizer) and find_spec("pyarrow") is not None
        self.word_cache: dict[bytes, bytes] = {}
        # A Unigram model can still emit control tokens for plain text, so remap them to [UNK].
        special_ids = SpecialIds.from_tokenizer(tokenizer)
        self.id_remap = np.arange(get_vocab_size(tokenizer), dtype=self.dtype)
        if special_ids.unk is not None:
            reserved_ids = special_ids.control_ids if match_added_tokens else special_ids.all_special_ids
            self.id_remap[list(reserved_ids)] = special_ids.unk

    def __call__(self, texts: list[bytes]) -> list[bytes]:
        return self._encode_with_cache(texts) if self.use_word_cache and any(texts) else self._encode_directly(texts)

    def _encode_directly(self, texts: list[bytes]) -> list[bytes]:
        encodings = self.tokenizer.encode_batch_fast([text.decode() for text in texts], add_special_tokens=False)
        ids = [encoding.ids for encoding in encodings]
        id_bytes = self.id_remap[np.fromiter(chain.from_iterable(ids), np.int32)].tobytes()
        bounds = self.dtype.itemsize * np.cumsum([0, *map(len, ids)])
        return [id_bytes[start:end] for start, end in pairwise(bounds.tolist())]

    def _encode_with_cache(self, texts: list[bytes]) -> list[bytes]:
        import pyarrow as pa

        joined = b"".join(texts)
        text_starts = np.cumsum([0, *map(len, texts)])
        is_start = np.zeros(len(joined) + 1, bool)
        is_start[1:-1] = _find_word_boundaries(joined)
        is_start[text_starts] = True
        starts = np.flatnonzero(is_start)
        buffers = [None, pa.py_buffer(starts), pa.py_buffer(joined)]
        words = pa.Array.from_buffers(pa.large_binary(), len(starts) - 1, buffers).dictionary_encode()

        unique_words = words.dictionary.to_numpy(zero_copy_only=False).tolist()
        ids = list(map(self.word_cache.get, unique_words))
        cache_misses = [index for index, cached in enumerate(ids) if cached is None]
        if len(self.word_cache) > MAX_CACHED_WORDS:
            self.word_cache = {}
        new_ids = self._encode_directly([unique_words[index] for index in cache_misses])
        for index, encoded in zip(cache_misses, new_ids, strict=True):
            ids[index] = encoded
            if len(unique_words[index]) <= MAX_CACHED_WORD_BYTES:
                self.word_cache[unique_words[index]] = encoded

        _, offsets, id_buffer = pa.array(ids, pa.large_binary()).take(words.indices).buffers()
        id_bytes = id_buffer.to_pybytes()
        bounds = np.frombuffer(offsets, np.int64)[np.searchsorted(starts, text_starts)]
        return [id_bytes[start:end] for start, end in pairwise(bounds.tolist())]


def _supports_word_cache(tokenizer: Tokenizer) -> bool:
    """Whether tokenizing word by word gives the same ids as tokenizing the full text."""
    tokenizer_json = json.loads(tokenizer.to_str())
    for token in tokenizer_json["added_tokens"]:
        if token["rstrip"] or token["single_word"] or _find_word_boundaries(token["content"].encode()).any():
            return False
    normalizer = tokenizer_json["normalizer"] or {"normalizers": []}
    normalizer_types = {step["type"] for step in normalizer.get("normalizers", [normalizer])}
    pre_tokenizer = tokenizer_json["pre_tokenizer"] or {"type": None}
    is_gpt2 = pre_tokenizer["type"] == "ByteLevel" and pre_tokenizer["use_regex"]
    if (is_gpt2 and not pre_tokenizer["add_prefix_space"]) or pre_tokenizer == BYTE_LEVEL_PRE_TOKENIZER:
        return normalizer_types <= {"NFC", "Lowercase"}  # spaces are tokens too, so the normalizer must not add any
    is_bert = pre_tokenizer["type"] in ("BertPreTokenizer", "Whitespace") or pre_tokenizer == WORDPIECE_PRE_TOKENIZER
    return is_bert and normalizer_types <= WORD_LOCAL_NORMALIZERS
