"""The gradient noise scale (McCandlish et al., 2018): about the batch size past which larger ones stop saving steps.

The mean gradient of b sequences has an expected squared norm of |G|² + S / b, where G is the true gradient and S the
trace of one sequence's gradient covariance. A step's first forward-backward pass and the complete step are two
values of b, which determine both unknowns. The noise scale is S / |G|².
"""

import torch
from torch import Tensor, nn

AVERAGED_STEPS = 50  # one step's estimates are too noisy to divide


class GradientNoiseScale(nn.Module):
    """Running estimates on the device. All arguments and results are scalars."""

    def __init__(self) -> None:
        super().__init__()
        self.means: Tensor = nn.Buffer(torch.zeros(2))  # of S and of |G|²

    def update(self, small_norm_squared: Tensor, small_size: Tensor, norm_squared: Tensor, batch_size: int) -> Tensor:
        """From the squared gradient norms at two batch sizes, the noise scale in sequences; NaN if undetermined."""
        variance = (small_norm_squared - norm_squared) / (1 / small_size - 1 / batch_size)
        estimates = torch.stack([variance, norm_squared - variance / batch_size])
        self.means.copy_(self.means.lerp(estimates, 1 / AVERAGED_STEPS).where(estimates.isfinite().all(), self.means))
        return (self.means[0] / self.means[1]).where((self.means > 0).all(), torch.nan)
