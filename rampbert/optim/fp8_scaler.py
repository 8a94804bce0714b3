"""The scales of `run.precision=fp8`. Its state is on the device, so that a step never waits for the host.

Scaling is delayed: a kernel quantizes its output before it knows the amax, so the scale of an input or a gradient comes
from the amax of recent steps, with a margin. A weight's amax is measured first. Scales are powers of two, which
multiply exactly: so they change a rounded value only at the ends of its dtype's range.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed import ReduceOp

from rampbert.distributed.context import DistributedContext
from rampbert.distributed.shards import gather_full_tensor
from rampbert.kernels.fp8.projection import AMAX, DTYPES, GRADIENT, INVERSE_SCALE, SCALE, WEIGHT, quantize
from rampbert.model.fp8 import Fp8Model

HISTORY_LENGTH = 16  # steps
# For INPUT, WEIGHT and GRADIENT. A gradient's amax is in units of the loss weight, which changes with the batch size.
MARGINS = 2.0, 1.0, 16.0  # how far the amax may rise without saturating
DEFAULT_AMAX = 64.0, 1.0, 16.0  # for a matrix that has not been measured
MAX_EXPONENT = 60  # so that the product of two scales is finite


class Fp8Scaler(nn.Module):
    """Holds each matrix's amax history, and `saturation_count`: how often a matrix was clamped during a step."""

    def __init__(self, fp8: Fp8Model, distributed: DistributedContext) -> None:
        super().__init__()
        self.fp8, self.distributed = fp8, distributed
        self.amax_history: Tensor = nn.Buffer(fp8.scaling.new_zeros(HISTORY_LENGTH, *fp8.scaling.shape[:2]))
        self.saturation_count: Tensor = nn.Buffer(fp8.scaling.new_zeros((), dtype=torch.int64))
        constants = [[torch.finfo(dtype).max for dtype in DTYPES], MARGINS, DEFAULT_AMAX]
        self.limits, self.margins, self.default_amax = fp8.scaling.new_tensor(constants)

    @contextmanager
    def activate(self, loss_weight: Tensor, is_calibration: bool = False) -> Iterator[None]:
        """Run one step's passes in FP8. A calibration is not a step: it only measures matrices without a history."""
        units = torch.ones_like(self.limits)
        units[GRADIENT] = loss_weight
        self._set_scales_and_quantize_weights(units)
        self.fp8.is_active = True
        try:
            yield
        finally:
            self.fp8.is_active = False
        amax = self.distributed.all_reduce(self.fp8.scaling[..., AMAX].clone(), ReduceOp.MAX)
        finite_amax = (amax / units).nan_to_num(0, 0)
        if is_calibration:
            self.amax_history[0] += finite_amax * (self.amax_history.amax(0) == 0)
        else:
            self.saturation_count += (amax * self.fp8.scaling[..., SCALE] > self.limits).sum()
            self.amax_history.copy_(torch.cat([finite_amax[None], self.amax_history[:-1]]))

    @torch.no_grad()
    def _set_scales_and_quantize_weights(self, units: Tensor) -> None:
        projections, scaling = self.fp8.projections.values(), self.fp8.scaling
        weights = [gather_full_tensor(projection.module.weight) for projection in projections]
        amax = self.amax_history.amax(0)
        amax[:, WEIGHT] = torch.stack(torch._foreach_norm(weights, torch.inf))
        amax = amax.where(amax > 0, self.default_amax) * units
        exponents = (self.limits / (self.margins * amax)).log2().floor().clamp(-MAX_EXPONENT, MAX_EXPONENT)
        scaling.zero_()
        scaling[..., SCALE], scaling[..., INVERSE_SCALE] = exponents.exp2(), (-exponents).exp2()
        for projection, weight in zip(projections, weights, strict=True):
            quantize(weight, projection.weight, projection.backend)
