"""A corpus, a classification task and a model to fine-tune, for benchmarks that have no network."""

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from rampbert.config import Config
from rampbert.data.tokenizer import load_tokenizer
from rampbert.finetuning.tasks import Example, Task
from rampbert.model.encoder import BERT
from rampbert.model.hf_export import export_model
from rampbert.training.startup.resolution import create_model_config

SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
CLS_ID, SEP_ID = SPECIAL_TOKENS.index("[CLS]"), SPECIAL_TOKENS.index("[SEP]")
MEDIAN_DOCUMENT_TOKENS = 600  # log-normal, with a mean of about 1,000
MEDIAN_SENTENCE_TOKENS = 20


def write_corpus(directory: Path, vocab_size: int, token_count: int) -> dict[str, Path]:
    """Write Zipf-distributed tokens, each repeated four times so that any vocabulary is learnable. Return overrides."""
    words = [*SPECIAL_TOKENS, *(f"w{index}" for index in range(len(SPECIAL_TOKENS), vocab_size))]
    tokenizer = Tokenizer(models.WordPiece({word: index for index, word in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", SEP_ID), ("[CLS]", CLS_ID))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(directory / "tokenizer.json"))

    rng = np.random.default_rng(0)
    ids = _sample_token_ids(rng, vocab_size, token_count // 4).astype("<u2").repeat(4)
    document_ends = _sample_lengths(rng, MEDIAN_DOCUMENT_TOKENS, 1.0, token_count // MEDIAN_DOCUMENT_TOKENS).cumsum()
    ids[document_ends[document_ends < len(ids)]] = SEP_ID
    ids.tofile(directory / "train.bin")
    return {"data.train_path": directory / "train.bin", "data.tokenizer": directory / "tokenizer.json"}


def create_task(vocab_size: int, example_count: int) -> Task:
    """Return sentence pairs of varying lengths, so that batches need padding. The dev set is a quarter as large."""
    rng = np.random.default_rng(0)

    def create_example(index: int) -> Example:
        lengths = _sample_lengths(rng, MEDIAN_SENTENCE_TOKENS, 0.5, 2)
        texts = (" ".join(f"w{word}" for word in _sample_token_ids(rng, vocab_size, length)) for length in lengths)
        return tuple(texts), str(index % 2)

    train, dev = ([create_example(index) for index in range(count)] for count in (example_count, example_count // 4))
    return Task("synthetic", ("accuracy",), ("0", "1"), train, {"dev": dev})


def export_random_model(config: Config, output_directory: Path) -> None:
    tokenizer = load_tokenizer(str(config.data.tokenizer))
    export_model(BERT(create_model_config(config, tokenizer, None)), tokenizer, output_directory)


def _sample_token_ids(rng: np.random.Generator, vocab_size: int, count: int) -> np.ndarray:
    return len(SPECIAL_TOKENS) + rng.zipf(1.2, count) % (vocab_size - len(SPECIAL_TOKENS))


def _sample_lengths(rng: np.random.Generator, median: int, sigma: float, count: int) -> np.ndarray:
    return np.ceil(rng.lognormal(np.log(median), sigma, count)).astype(np.int64)
