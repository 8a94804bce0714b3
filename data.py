"""The training datasets of train.py. They are defined in rampbert/data/datasets.py; to change them, subclass here."""

from rampbert.data import datasets, tokenizer


class BERTDataset(datasets.BERTDataset):
    """Unmasked sequences. Override `read_sequences(indices)`, or the slower `__getitem__(index)`."""


class InMemoryBERTDataset(BERTDataset, datasets.InMemoryBERTDataset):
    """The same sequences under `train.in_memory`."""


load_tokenizer = tokenizer.load_tokenizer  # for a loop of your own; train.py uses the data's tokenizer
