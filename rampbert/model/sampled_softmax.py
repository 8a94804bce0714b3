"""`train.negatives`: a sampled softmax over the batch's labels and a sample of the other tokens.

In a model with a small hidden size, the logits of the full vocabulary take a third of the step. The negatives are drawn
by priority sampling (Duffield, Lund and Thorup, 2007) with weights exp(output bias), which track token frequency. Each
is reweighted by its inverse inclusion probability, so the estimate of the softmax denominator is unbiased.
"""

import torch
from torch import Tensor


def sample_softmax_candidates(
    weight: Tensor, bias: Tensor, labels: Tensor, negatives: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Restrict `weight` [V, D], `bias` [V] and `labels` [N] to C = N + `negatives` candidate tokens, a static size.

    Returns:
        The candidates' weights [C, D]; their biases [C], minus the log inclusion probability; and the labels [N] as
        indices into the candidates, with -100 unchanged. If C is at least V, the inputs themselves.
    """
    count = len(labels) + negatives
    if count >= len(bias):
        return weight, bias, labels
    label_ids = labels.clamp(min=0)
    log_weights = bias.detach().index_fill(0, label_ids, torch.inf)  # every label is a candidate
    priorities, candidates = (log_weights - (1 - torch.rand_like(log_weights)).log()).topk(count + 1)
    candidates, threshold = candidates[:-1], priorities[-1]
    log_inclusion_probs = (log_weights[candidates] - threshold).clamp(max=0)
    indices = torch.zeros_like(bias, dtype=torch.long).scatter(0, candidates, torch.arange(count, device=bias.device))
    weight, bias = weight.index_select(0, candidates), bias.index_select(0, candidates) - log_inclusion_probs
    return weight, bias, indices[label_ids].where(labels >= 0, labels)
