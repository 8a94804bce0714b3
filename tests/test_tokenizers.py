import json
import random
import shutil
import unicodedata
from itertools import groupby
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from helpers import generate_sentences, load_or_skip, read_stored_ids
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from rampbert import UserError, load_tokenizer
from rampbert.config import DataConfig
from rampbert.data.preprocessing import tokenizer_training
from rampbert.data.preprocessing.batch_tokenizer import CachingTokenizer
from rampbert.data.preprocessing.discovery import find_sources
from rampbert.data.preprocessing.documents import SPLITS
from rampbert.data.preprocessing.prepare import prepare_directory
from rampbert.data.tokenizer import SpecialIds, resolve_tokenizer_path
from rampbert.utils.hub import DownloadError

# cls, sep, pad, mask
PUBLISHED_SPECIAL_IDS = {
    "google-bert/bert-base-uncased": (101, 102, 0, 103),
    "FacebookAI/roberta-base": (0, 2, 1, 50_264),
    "answerdotai/ModernBERT-base": (50_281, 50_282, 50_283, 50_284),
    "openai-community/gpt2": (50_256, 50_256, 50_258, 50_257),
}
EDGE_CASE_STRINGS = [
    " ",
    " ",
    "  ",
    "\n",
    "\t",
    "\u00a0",
    "\u3000",
    "\x1c",
    "\u0301",
    "'s",
    "fox",
    "É",
    "Σ",
    "р",
    "中",
    "1",
    ".",
    "[MASK]",
    ",",
    '"',
    ")",
    "<s>",
]


@pytest.fixture(scope="module", params=["wordpiece", "bpe", *PUBLISHED_SPECIAL_IDS])
def caching_tokenizer(request):
    if request.param in PUBLISHED_SPECIAL_IDS:
        return CachingTokenizer(load_or_skip(load_tokenizer, request.param))
    texts = [
        *generate_sentences(50),
        *("".join(np.random.default_rng(seed).choice(EDGE_CASE_STRINGS, 30)) for seed in range(50)),
    ]
    return CachingTokenizer(tokenizer_training.train_tokenizer(texts, 500, request.param))


@given(
    st.lists(
        st.lists(st.sampled_from(EDGE_CASE_STRINGS) | st.characters(codec="utf-8"), max_size=40).map("".join),
        max_size=5,
    )
)
def test_word_cache_matches_direct_tokenization(caching_tokenizer, texts):
    assert caching_tokenizer.use_word_cache
    actual = [np.frombuffer(ids, "<u2").tolist() for ids in caching_tokenizer([text.encode() for text in texts])]
    assert actual == [caching_tokenizer.tokenizer.encode(text, add_special_tokens=False).ids for text in texts]


def test_unigram_model_bypasses_the_word_cache_and_emits_no_control_token():
    tokens = ["<unk>", "<s>", "</s>", "<pad>", "<mask>", "▁", "▁a▁a", "a"]
    unigram = Tokenizer(models.Unigram([(token, -1.0) for token in tokens], 0, False))
    unigram.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    assert np.frombuffer(CachingTokenizer(unigram)([b"a a<mask>"])[0], "<u2").tolist() == [6, 0]


@pytest.mark.parametrize("name", PUBLISHED_SPECIAL_IDS)
def test_published_tokenizers_keep_their_own_special_ids(name):
    tokenizer = load_or_skip(load_tokenizer, name)
    special_ids = SpecialIds.from_tokenizer(tokenizer)
    assert (special_ids.cls, special_ids.sep, special_ids.pad, special_ids.mask) == PUBLISHED_SPECIAL_IDS[name]
    Path("a.txt").write_text("Hello É")
    prepare_directory(DataConfig(sources=["a.txt"], tokenizer=name, split=[1, 0, 0]), Path("out"))
    assert [special_ids.cls, *read_stored_ids("out")] == tokenizer.encode("Hello É").ids
    assert SpecialIds.from_tokenizer(load_tokenizer("out")) == special_ids


@pytest.mark.parametrize(
    "tokenizer_type, cased, decoded",
    [("wordpiece", None, "the"), ("wordpiece", True, "The"), ("bpe", None, "The"), ("bpe", False, "the")],
)
def test_cased_default_and_override(tokenizer_type, cased, decoded):
    tokenizer = tokenizer_training.train_tokenizer(list(generate_sentences(50)), 300, tokenizer_type, cased)
    assert tokenizer.decode(tokenizer.encode("The").ids) == decoded
    assert tokenizer.encode("The [MASK]").ids[-2:] == [4, 3] and len(tokenizer.encode("The [MASK]").ids) == 4


def test_text_sample_is_bounded_and_uniform():
    Path("a.txt").write_text("\n".join(map(str, range(10_000))))
    sample = tokenizer_training.sample_text(
        find_sources(DataConfig(sources=["a.txt"]))[0], DataConfig(), max_bytes=4000
    )
    assert 50 < len(sample) < 200 and 4000 < np.mean(list(map(int, sample))) < 6000


def test_directory_with_only_vocab_txt_loads():
    Path("old").mkdir()
    Path("old/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nfox\n")
    Path("old/config.json").write_text('{"model_type": "bert"}')
    assert load_tokenizer("old").encode("Fox").ids == [2, 5, 3]


@pytest.mark.parametrize("source", ["old", "old/vocab.txt"])
@pytest.mark.parametrize(
    "tokens, settings, cased, text, expected",
    [
        ("fox Fox", None, None, "Fox", "Fox"),
        ("fox Fox", None, False, "Fox", "fox"),
        ("fox", None, True, "Fox", "[UNK]"),
        ("fox Fox", {"do_lower_case": True}, None, "Fox", "fox"),
        ("cafe", None, None, "Café", "cafe"),
        ("फल फूल", None, None, "फूल", "फूल"),
    ],
)
def test_vocab_txt_keeps_its_case_and_marks(source, tokens, settings, cased, text, expected):
    Path("old").mkdir()
    lines = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *tokens.split()]
    Path("old/vocab.txt").write_bytes("\r\n".join([*lines, "", ""]).encode("utf-8-sig"))
    if settings:
        Path("old/tokenizer_config.json").write_text(json.dumps(settings))
    assert load_tokenizer(source, cased).encode(text).ids == [2, lines.index(expected), 3]


@pytest.mark.parametrize("name", ["google-bert/bert-base-cased", "google-bert/bert-base-uncased"])
def test_hub_model_with_only_vocab_txt_matches_its_tokenizer_json(name):
    expected = load_or_skip(load_tokenizer, name)
    with patch("rampbert.data.tokenizer.resolve_local_or_hub_path", side_effect=DownloadError):
        path = load_or_skip(resolve_tokenizer_path, name).with_name("vocab.txt")
    text = "Hello É, naïve 中文 [MASK]"
    for source in (path, shutil.copy(path, "vocab.txt")):  # with and without its tokenizer_config.json
        assert load_tokenizer(source).encode(text).ids == expected.encode(text).ids


def test_cased_that_contradicts_a_given_tokenizer_is_rejected(prepared_directory):
    with pytest.raises(UserError, match="data.cased is True, but .* drops case"):
        load_tokenizer(prepared_directory, cased=True)


def test_added_special_tokens_get_their_ids_and_control_tokens_stay_text(tokenizer):
    extended = Tokenizer.from_str(tokenizer.to_str())
    extended.add_special_tokens(["[USER]"])
    ids = np.frombuffer(CachingTokenizer(extended)([b"[USER] fox [MASK] [SEP]"])[0], "<u2").tolist()
    assert ids[:2] == [160, tokenizer.token_to_id("fox")] and not {3, 4} & set(ids)


SCRIPT_RANGES = [(0x20, 0x24F), (0x300, 0x6FF), (0x900, 0xEFF), (0x1E00, 0x1EFF), (0x3040, 0x9FFF), (0x1F300, 0x1F6FF)]


@pytest.mark.parametrize("seed", range(5))
def test_default_prepare_round_trips_text_in_any_script(seed):
    rng = random.Random(seed)

    def generate_word():
        low, high = rng.choice(SCRIPT_RANGES)
        return "".join(chr(rng.randint(low, high)) for _ in range(rng.choice([1, 3, 8, 300])))

    def generate_line():
        words = [
            rng.choice([*EDGE_CASE_STRINGS, generate_word(), generate_word(), "\u200d", "\U0010ffff"])
            for _ in range(20)
        ]
        return rng.choice(["", "    ", "\t"]) + "X" + "".join(words) + "."

    texts = ["\n".join(generate_line() for _ in range(3)) for _ in range(40)]
    Path("a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    prepare_directory(DataConfig(sources=["a.jsonl"]), Path("out"))
    tokenizer, ids = load_tokenizer("out"), [index for split in SPLITS for index in read_stored_ids("out", split)]
    documents = [list(group) for is_separator, group in groupby(ids, key=(3).__eq__) if not is_separator]
    assert min(map(min, documents)) > 4
    assert sorted(map(tokenizer.decode, documents)) == sorted(unicodedata.normalize("NFC", text) for text in texts)


@pytest.mark.parametrize("tokenizer_type", ["bpe", "wordpiece"])
def test_marks_stay_with_their_letters_and_long_words_are_encoded(tokenizer_type):
    words, protein = ["फूल", "फल", "สวัสดี", "việt"], "".join(random.Random(0).choices("acgt", k=450))
    tokenizer = tokenizer_training.train_tokenizer([" ".join(words)] * 999 + [protein], 400, tokenizer_type)
    ids = tokenizer.encode(" ".join(words), add_special_tokens=False).ids
    assert [tokenizer.decode([index]).strip() for index in ids] == words
    assert tokenizer.decode(tokenizer.encode(protein).ids).replace(" ", "") == protein
