"""The model that train.py trains. It is defined in rampbert/model/encoder.py; to change it, subclass it here."""

from rampbert.model import encoder


class Block(encoder.Block):
    """One encoder layer. Override `__init__(config, layer)` to replace its modules, or `forward`."""


class BERT(encoder.BERT):
    """With `labels`, `forward` returns the loss; or a dict with "loss" and auxiliary losses to log."""

    block_class = Block


BERTConfig = encoder.BERTConfig  # for a loop of your own; train.py builds it from the config's `model` section
