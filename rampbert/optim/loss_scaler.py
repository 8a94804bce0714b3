"""Dynamic loss scaling for fp16. Its state is on the device, so that a step never waits for the host."""

import torch
from torch import Tensor, nn

INITIAL_LOSS_SCALE = 2.0**14
MIN_LOSS_SCALE = 2.0**-8
LOSS_SCALE_GROWTH_INTERVAL = 1000  # consecutive finite steps before the scale doubles


class LossScaler(nn.Module):
    """Halves `scale` after a non-finite step, and doubles it after many finite ones. Disabled, it stays 1."""

    def __init__(self, enabled: bool) -> None:
        super().__init__()
        self.enabled = enabled
        self.scale: Tensor = nn.Buffer(torch.tensor(INITIAL_LOSS_SCALE if enabled else 1.0))
        self.consecutive_finite_steps: Tensor = nn.Buffer(torch.tensor(0))

    def update(self, loss: Tensor, is_finite: Tensor) -> Tensor | bool:
        """Adjust the scale. Return whether this step overflowed only because the scale was too high."""
        if not self.enabled:
            return False
        is_scale_overflow = ~is_finite & loss.isfinite() & (self.scale > 1)
        self.consecutive_finite_steps.add_(1).mul_(is_finite)
        should_grow = self.consecutive_finite_steps % LOSS_SCALE_GROWTH_INTERVAL == 0
        self.scale.mul_(torch.where(is_finite, torch.where(should_grow, 2.0, 1.0), 0.5)).clamp_(min=MIN_LOSS_SCALE)
        return is_scale_overflow
