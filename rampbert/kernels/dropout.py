"""Dropout with a vectorized CPU mask. The reference implementation is `F.dropout`.

On a CPU, torch generates one random number at a time, which takes a quarter of a training step. This draws two seeds
instead, and hashes them with each element's index, in integer arithmetic that vectorizes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HASH_MULTIPLIERS = (0x6A09E667, 0x3C6EF373, 0x510E527F)  # odd and patternless: the fractional bits of √2, √5 and √11


def dropout(x: Tensor, p: float) -> Tensor:
    """Zero each element of `x`, of any shape, with probability `p`, and scale the others by 1 / (1 - p)."""
    if not p:
        return x
    if not x.is_cpu or x.numel() >= 2**31:
        return F.dropout(x, p)
    first_seed, second_seed = torch.randint(2**31 - 1, (2,)).int()
    bits = torch.arange(x.numel(), dtype=torch.int32).view(x.shape)
    for multiplier, seed in zip(HASH_MULTIPLIERS, (first_seed, second_seed, first_seed), strict=True):
        bits = (bits ^ seed) * multiplier
        bits = bits ^ ((bits >> 15) & 0x1FFFF)
    return torch.where(((bits >> 8) & 0xFFFFFF) >= round(p * 2**24), x * (1 / (1 - p)), 0)


class Dropout(nn.Dropout):
    """`nn.Dropout` that calls this module's `dropout`. The output has the input's shape."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p if self.training else 0.0)
