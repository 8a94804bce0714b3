"""FP8 matrices, and the three matmuls of a linear layer on them.

A matrix is multiplied by one scale, so that its largest magnitude (amax) nearly fills the range of its dtype, and is
rounded to 8 bits. The matmul divides its result by both operands' scales. Inputs and weights are e4m3, which has more
precision; gradients are e5m2, which has more range. optim/fp8_scaler.py chooses the scales.

FP8 tensor cores need the reduced dimension of both operands to be contiguous. Each matrix takes part in two matmuls
that reduce over different dimensions, so it is stored twice: as it is, and transposed.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rampbert.kernels.dispatch import Backend

INPUT, WEIGHT, GRADIENT = range(3)  # the matrices of a projection
DTYPES = torch.float8_e4m3fn, torch.float8_e4m3fn, torch.float8_e5m2
INVERSE_SCALE, SCALE, AMAX = range(3)  # the elements of a matrix's `scaling`
SCALING_SIZE = 4  # cuBLAS needs the inverse scale at a multiple of 16 bytes
ALIGNMENT = 16  # and both dimensions at a multiple of this
MAX_FAST_ACCUMULATION_LENGTH = 4096  # the tensor cores' accumulator has 14 bits, too few for a longer sum


class Fp8Matrix(NamedTuple):
    """A quantized matrix [M, N]. Both layouts are padded with zeros to multiples of ALIGNMENT."""

    data: Tensor
    transposed: Tensor
    scaling: Tensor  # [SCALING_SIZE] in fp32; whatever writes the matrix raises its AMAX
    row_count: int  # M


def quantize(x: Tensor, target: Fp8Matrix, backend: Backend = "torch") -> None:
    """Write `x` [..., N], whose leading dimensions are the M rows, to `target`. Values out of range are clamped."""
    x = x.reshape(-1, x.size(-1))
    if backend == "triton":
        from rampbert.kernels.fp8.quantize_triton import launch_quantize

        return launch_quantize(x, target)
    limit, (row_count, column_count) = torch.finfo(target.data.dtype).max, x.shape
    quantized = (x.float() * target.scaling[SCALE]).clamp(-limit, limit).to(target.data.dtype)
    target.data[:row_count, :column_count] = quantized
    target.transposed[:column_count, :row_count] = quantized.T
    target.scaling[AMAX] = target.scaling[AMAX].fmax(x.abs().max())


class Fp8Projection:
    """The FP8 state of `x @ module.weight.T`, with `x` [M, K] and the weight [N, K].

    `scaling` is [3, SCALING_SIZE], for INPUT, WEIGHT and GRADIENT. `weight` is written once a step, by the scaler.
    """

    def __init__(self, module: nn.Linear | nn.Embedding, scaling: Tensor, backend: Backend) -> None:
        self.module, self.scaling, self.backend = module, scaling.unbind(), backend
        self.output_size, self.input_size = module.weight.shape
        self.weight = self._allocate(WEIGHT, self.output_size, self.input_size)

    def allocate_input(self, row_count: int) -> Fp8Matrix:
        return self._allocate(INPUT, row_count, self.input_size)

    def allocate_gradient(self, row_count: int) -> Fp8Matrix:
        return self._allocate(GRADIENT, row_count, self.output_size)

    def compute_output(self, x: Fp8Matrix, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
        """The output [M, N] in `dtype`. Its rows are not contiguous if N is padded."""
        if bias is not None:
            bias = F.pad(bias.to(dtype), (0, -len(bias) % ALIGNMENT))
        output = _matmul(x.data, self.weight.data, x.scaling, self.weight.scaling, dtype, bias)
        return output[: x.row_count, : self.output_size]

    def compute_gradients(self, d_out: Fp8Matrix, x_transposed: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The gradient of `x` [M, K] in `dtype`, and that of the weight [N, K] in fp32."""
        d_x = _matmul(d_out.data, self.weight.transposed, d_out.scaling, self.weight.scaling, dtype)
        d_weight = _matmul(d_out.transposed, x_transposed, d_out.scaling, self.scaling[INPUT], torch.float32)
        return d_x[: d_out.row_count, : self.input_size], d_weight[: self.output_size, : self.input_size]

    def _allocate(self, role: int, *shape: int) -> Fp8Matrix:
        padded_shape = tuple(size + -size % ALIGNMENT for size in shape)
        allocate, scaling = torch.empty if padded_shape == shape else torch.zeros, self.scaling[role]
        data = allocate(padded_shape, dtype=DTYPES[role], device=scaling.device)
        return Fp8Matrix(data, allocate(padded_shape[::-1], dtype=data.dtype, device=data.device), scaling, shape[0])


def _matmul(
    a: Tensor, b: Tensor, a_scaling: Tensor, b_scaling: Tensor, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """`a @ b.T + bias`, unscaled."""
    is_short = a.size(1) <= MAX_FAST_ACCUMULATION_LENGTH
    scales = a_scaling[INVERSE_SCALE], b_scaling[INVERSE_SCALE]
    return torch._scaled_mm(a, b.T, *scales, bias, out_dtype=dtype, use_fast_accum=is_short)
