"""Signals and clocks differ between ranks, and the decisions that follow from them must not."""

from dataclasses import dataclass

from rampbert.distributed.context import DistributedContext

SYNC_INTERVAL_SECONDS = 0.1


@dataclass
class HostSynchronizer:
    """Agrees on the stop code and the elapsed time. If steps are short, the ranks do not wait after each one."""

    distributed: DistributedContext
    elapsed_seconds: float  # as last agreed
    step_count: int = 0  # since then
    step_interval: int = 1

    def synchronize(self, stop_code: int, elapsed_seconds: float, is_required: bool) -> tuple[int, float]:
        """Call it after each step. Return both maxima over the ranks; or, if not due, 0 and the last agreed time."""
        self.step_count += 1
        if not (is_required or self.distributed.world_size == 1 or self.step_count >= self.step_interval):
            return 0, self.elapsed_seconds
        max_stop_code, elapsed_seconds = self.distributed.all_reduce_max(stop_code, elapsed_seconds)
        step_seconds = max(1e-6, elapsed_seconds - self.elapsed_seconds) / self.step_count
        self.step_interval = min(2 * self.step_count, int(SYNC_INTERVAL_SECONDS / step_seconds))
        self.elapsed_seconds, self.step_count = elapsed_seconds, 0
        return int(max_stop_code), elapsed_seconds
