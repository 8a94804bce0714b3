"""Process isolation, so that no benchmark inherits another's threads, caches or malloc settings."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Self

EXIT_TIMEOUT_SECONDS = 30


class WorkerError(RuntimeError):
    """A worker raised an exception, whose traceback is the message, or exited without a result."""


class Worker:
    """Runs `function(parent_connection, *arguments)` in a spawned process. Its last message is the return value."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.connection, child_end = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        self.process = context.Process(target=_run_worker, args=(child_end, function, arguments))
        with child_end:  # with one owner of each end, a process that exits gives the other EOF
            self.process.start()

    def receive(self, timeout_seconds: float | None = None) -> Any:
        """Return the next message. Raise WorkerError if the worker has failed, and TimeoutError on timeout."""
        if not self.connection.poll(timeout_seconds and max(0, timeout_seconds)):
            raise TimeoutError("the worker sent no result before its timeout")
        try:
            message = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join(EXIT_TIMEOUT_SECONDS)
            raise WorkerError(f"the worker exited with status {self.process.exitcode}") from None
        if isinstance(message, WorkerError):
            raise message
        return message

    def resume(self, timeout_seconds: float | None = None) -> Any:
        """Unblock a worker that waits in `recv`, and return its next message."""
        with suppress(ConnectionError):  # `receive` reports why it has exited
            self.connection.send(None)
        return self.receive(timeout_seconds)

    def kill(self) -> None:
        """Kill the worker and its descendants, since a forked loader worker would keep its GPU memory allocated."""
        if not self.connection.closed:
            kill_process_group(self.process.pid)
            self.process.kill()  # it may not have created its process group yet
            self.process.join()
            self.connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        if exception_type is None:
            self.process.join(EXIT_TIMEOUT_SECONDS)
        self.kill()


def run_in_subprocess(function: Callable[..., Any], *arguments: Any, timeout_seconds: float | None = None) -> Any:
    """Return `function(*arguments)`, run in a spawned process. On timeout, kill it and raise TimeoutError."""
    with Worker(_call_without_connection, function, *arguments) as worker:
        return worker.receive(timeout_seconds)


def kill_process_group(leader_pid: int | None) -> None:
    if leader_pid:
        with suppress(ProcessLookupError):
            os.killpg(leader_pid, signal.SIGKILL)


def _run_worker(parent_connection: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    os.setpgid(0, 0)
    try:
        result = function(parent_connection, *arguments)
    except Exception:
        result = WorkerError(traceback.format_exc())
    with suppress(ConnectionError):  # the parent has exited
        parent_connection.send(result)


def _call_without_connection(_: Connection, function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
