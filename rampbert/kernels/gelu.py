"""The exact (erf) GELU. The reference implementation is `F.gelu`.

Compiled for a CPU, `F.gelu` calls a math library's erf and exp for every SIMD vector. Rational approximations give the
same values to fp32 precision, in inline arithmetic that takes half the time.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Coefficients (P, Q), lowest power first, of minimax fits ½ + x P(x²) / Q(x²) for |x| ≤ FIT_RANGE.
FIT_RANGE = 5.5  # beyond it, both functions are 0 or 1
NORMAL_CDF = (
    (0.398942235, 0.0338527867, 0.00467726965, 0.000168827151, 6.35213247e-06, 2.2749325e-08),
    (1.0, 0.251522271, 0.0286459529, 0.00188445316, 7.36479993e-05, 1.19750383e-06),
)
GELU_DERIVATIVE = (
    (0.79788532, -0.0309439084, 0.0142190381, 2.05933538e-05, 3.58031875e-05, 1.90872049e-07),
    (1.0, 0.29455875, 0.0409885202, 0.00352182007, 0.000192060371, 8.88711498e-06),
)


def gelu(x: Tensor) -> Tensor:
    """The elementwise GELU of `x`, of any shape."""
    return RationalGelu.apply(x) if x.is_cpu and torch.compiler.is_compiling() else F.gelu(x)


class RationalGelu(torch.autograd.Function):
    """Elementwise GELU, x * cdf(x), with rational approximations of the normal CDF and of the derivative."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return (x * _evaluate_rational(x, NORMAL_CDF)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Tensor:
        return (d_out * _evaluate_rational(ctx.saved_tensors[0], GELU_DERIVATIVE)).to(d_out.dtype)


def _evaluate_rational(x: Tensor, coefficients: tuple[tuple[float, ...], ...]) -> Tensor:
    x = x.float().clamp(-FIT_RANGE, FIT_RANGE)
    return 0.5 + x * _evaluate_polynomial(x * x, coefficients[0]) / _evaluate_polynomial(x * x, coefficients[1])


def _evaluate_polynomial(x: Tensor, coefficients: tuple[float, ...]) -> Any:
    """Horner's method."""
    return coefficients[0] + x * _evaluate_polynomial(x, coefficients[1:]) if len(coefficients) > 1 else coefficients[0]
