"""Fit a new masked-language-model head to a frozen encoder. A random head's gradient would damage the encoder."""

from dataclasses import replace
from itertools import islice

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn

from rampbert.config import TrainConfig
from rampbert.data.dataloader import get_dataloader
from rampbert.data.mixing import Mixture
from rampbert.model.encoder import BERT
from rampbert.utils.logging import log_info

SAMPLE_TOKEN_COUNT = 1 << 16  # or the run's budget, if that is less
PREDICTIONS_PER_STEP = 128
EPOCH_COUNT = 2
LEARNING_RATE = 2e-3
PRIOR_COUNT = 0.2  # added to each token's count, for the tokens that the sample lacks


def warm_up_head(model: BERT, mix: Mixture, tokenizer: Tokenizer, config: TrainConfig) -> None:
    """Train `model.head` in place, on the model's device. The encoder runs once over a sample of the training data."""
    log_info("model.init_from has no masked-language-model head; fitting a new one to the frozen encoder")
    hidden, labels, token_counts = _encode_sample(model, mix, tokenizer, config)
    head, embedding = model.head, model.embeddings.tokens.weight.detach()
    with torch.no_grad():
        nn.init.eye_(head.dense.weight)  # the encoder's outputs already lie near the embeddings of likely tokens
        head.bias.copy_(((token_counts + PRIOR_COUNT) / token_counts.sum()).log())
    generator = torch.Generator().manual_seed(config.seed)
    orders = [torch.randperm(len(labels), generator=generator) for _ in range(EPOCH_COUNT)]
    steps = torch.cat(orders).split(PREDICTIONS_PER_STEP)
    optimizer = torch.optim.Adam(head.parameters(), LEARNING_RATE)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(steps))
    for indices in steps:
        F.cross_entropy(head(hidden[indices], embedding, None), labels[indices]).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


@torch.no_grad()
def _encode_sample(model: BERT, mix: Mixture, tokenizer: Tokenizer, config: TrainConfig) -> tuple[Tensor, ...]:
    """The hidden states [N, D] and labels [N] of the sample's masked tokens, and each token's count [V]."""
    device, was_training = model.head.bias.device, model.training
    loader = get_dataloader(mix, tokenizer, replace(config, train_workers=0))
    hidden, labels, token_counts = [], [], torch.zeros_like(model.head.bias)
    model.eval()
    for micro_batch in islice(loader, -(-SAMPLE_TOKEN_COUNT // (config.micro_batch_size * config.seq_len))):
        batch = {name: tensor.to(device) for name, tensor in micro_batch.items()}
        is_labelled = (batch_labels := batch.pop("labels")) >= 0
        hidden.append(model.encode(**batch)[is_labelled])
        labels.append(batch_labels[is_labelled])
        # An unused prediction has no token to restore, so it writes to an extra column.
        columns = batch["positions"].where(is_labelled, config.seq_len)
        original_ids = F.pad(batch["input_ids"], (0, 1)).scatter(1, columns, batch_labels)[:, 1:-2]
        token_counts += original_ids.flatten().bincount(minlength=len(token_counts))
    model.train(was_training)
    return torch.cat(hidden), torch.cat(labels), token_counts
