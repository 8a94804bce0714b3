"""Detect a diverging run. The state is on the device, so that a step never waits for the host."""

import torch
from torch import Tensor, nn

AVERAGED_STEPS = 20  # of the running mean of the loss
TOKEN_LOSS_STD = 3.0  # about the standard deviation of one masked token's loss


class DivergenceDetector(nn.Module):
    """A step is divergent if it is not finite, or if its loss is over `margin` above the best running mean."""

    def __init__(self, margin: float) -> None:
        super().__init__()
        self.margin = margin
        self.skipped_steps: Tensor = nn.Buffer(torch.tensor(0))
        self.stable_steps: Tensor = nn.Buffer(torch.tensor(0))
        self.consecutive_divergent_steps: Tensor = nn.Buffer(torch.tensor(0))
        self.mean_loss: Tensor = nn.Buffer(torch.tensor(0.0))
        self.best_loss: Tensor = nn.Buffer(torch.tensor(torch.inf))

    def update(self, loss: Tensor, token_count: Tensor, is_finite: Tensor, is_scale_overflow: Tensor | bool) -> None:
        """Record one step. One with no masked token, or with too high a loss scale, is neither stable nor divergent."""
        is_counted = ~((token_count == 0) | is_scale_overflow)
        threshold = self.best_loss + (self.margin + 3 * TOKEN_LOSS_STD / token_count.sqrt())  # small batches are noisy
        is_stable = is_finite & is_counted & (loss <= threshold)
        self.skipped_steps += ~is_finite
        self.consecutive_divergent_steps.add_(is_counted).mul_(~is_stable)
        self.stable_steps += is_stable
        mean_update = (loss - self.mean_loss) / self.stable_steps.clamp(1, AVERAGED_STEPS)
        self.mean_loss += torch.where(is_stable, mean_update, 0.0)
        self.best_loss.copy_(torch.where(is_stable, self.best_loss.minimum(self.mean_loss), self.best_loss))

    def get_last_stable_step(self, step: int) -> int:
        """The last step whose weights did not diverge: the loss at step N is computed from those of step N - 1."""
        return step - int(self.consecutive_divergent_steps) - 1
