"""Turn SIGTERM, SIGUSR1 and Ctrl-C into a request to save and stop."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self

from rampbert.data.masking import Batch

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class StopSignalHandler:
    """While entered, `signal_number` is the stop signal that was received, or 0."""

    signal_number = 0

    def __enter__(self) -> Self:
        is_main_thread = threading.current_thread() is threading.main_thread()  # no other thread can set handlers
        self.previous_handlers = {
            number: signal.signal(number, self._handle) for number in STOP_SIGNALS if is_main_thread
        }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self.previous_handlers.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: object) -> None:
        if number == self.signal_number == signal.SIGINT:  # a second Ctrl-C does not wait for the save
            raise KeyboardInterrupt
        self.signal_number = number


def ignore_stop_signals(worker_id: int) -> None:
    """For loader workers: a job scheduler signals every process, and the current step still needs its data."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def iterate_and_stop_workers(loader: Iterable[Batch]) -> Iterator[Iterator[Batch]]:
    """Workers that ignore SIGTERM must be stopped explicitly, and torch has no public method for it."""
    iterator = iter(loader)
    try:
        yield iterator
    finally:
        if stop_workers := getattr(iterator, "_shutdown_workers", None) or getattr(iterator, "close", None):
            stop_workers()
