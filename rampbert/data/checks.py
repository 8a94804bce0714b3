"""Checks before the first step, for data on which training would finish without an error but learn nothing useful."""

import numpy as np

from rampbert.config import DataConfig, TrainConfig
from rampbert.data.corpus import Corpus
from rampbert.data.datasets import BERTDataset
from rampbert.data.masking import Masker, get_mask_probability
from rampbert.data.rng import RngStream, fold_in, permute
from rampbert.data.shards import get_prepared_directories, read_manifest
from rampbert.data.tokenizer import check_unknown_fraction
from rampbert.utils.errors import UserError

SAMPLED_TOKENS = 1 << 17
MIN_MASKED_RATIO = 0.9  # actual mask probability / requested mask probability


def check_training_data(corpus: Corpus, data: DataConfig, train: TrainConfig) -> None:
    """Check the unknown-token fraction and the actual mask probability on a fixed sample of each dataset."""
    tokenizer, masker = corpus.tokenizer, Masker(corpus.tokenizer, train)
    sample_size, max_seqs = max(1, SAMPLED_TOKENS // train.seq_len), train.max_train_seqs
    for entry in corpus.mix.values():
        dataset = BERTDataset(entry.train_path, tokenizer, train.seq_len, max_seqs, frame_rows=train.frame_rows)
        # A small dataset is repeated with different masks, to reduce the variance of the measurement.
        indices = permute(np.arange(sample_size) % len(dataset), len(dataset), RngStream.VALIDATION)
        sequences = dataset.read_sequences(indices)
        name = ", ".join(data.sources) or dataset.name
        maskable_count = int(masker.is_maskable[sequences].sum())
        unknown_count = int((sequences == masker.special_ids.unk).sum())
        fractions = [read_manifest(path)["unknown_text_fraction"] for path in get_prepared_directories(dataset.shards)]
        unknown_fraction = max([unknown_count / max(1, maskable_count + unknown_count), *fractions])
        check_unknown_fraction(unknown_fraction, name, corpus.tokenizer_name, data.max_unknown_fraction)
        if not maskable_count:
            raise UserError(f"{name} has only special tokens, so there is nothing to predict")

        for budget_fraction in (0.0, 1.0) if train.masking != "token" else ():
            labels = masker(sequences, fold_in(0, RngStream.MASK, np.arange(sample_size)), budget_fraction)["labels"]
            actual, requested = int((labels >= 0).sum()) / maskable_count, get_mask_probability(train, budget_fraction)
            if actual < MIN_MASKED_RATIO * requested:
                raise UserError(
                    f"train.masking={train.masking} masks {actual:.1%} of {name}, not the requested {requested:.1%}: "
                    f"too many {train.masking}s are longer than the {requested * train.seq_len:.0f} tokens masked in a "
                    "sequence; use train.masking=token, a larger train.seq_len or a smaller train.mean_span_words"
                )
