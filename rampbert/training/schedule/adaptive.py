"""`train.batch_size_anneal_shape=adaptive`: grow the batch size in proportion to the gradient noise scale.

Under Adam or Muon the noise scale's value is far from the best batch size, so only its growth is used: the batch size
is `micro_batch_size` times the noise scale's ratio to its own minimum.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from rampbert.metrics.gradient_noise_scale import AVERAGED_STEPS

UPDATE_INTERVAL = 10  # steps; reading the noise scale makes the host wait for the device


@dataclass
class AdaptiveBatchSize:
    """The decisions so far. All ranks see the same noise scale, and so decide alike."""

    batch_size: int
    min_noise_scale: float | None = None

    def update(self, step: int, noise_scale: Tensor, unit: int, max_size: int) -> None:
        """Raise `batch_size` to a multiple of `unit` of at most `max_size`, or leave it."""
        if step < AVERAGED_STEPS or step % UPDATE_INTERVAL or not math.isfinite(value := noise_scale.item()):
            return
        self.min_noise_scale = min(value, self.min_noise_scale or value)
        self.batch_size = max(self.batch_size, unit * min(int(value / self.min_noise_scale), max_size // unit))
