"""Train trials in worker processes. A worker is reused, because starting one takes seconds, until a trial fails.

They are not multiprocessing's workers: those import the caller's script again, and one crash breaks their pool.
"""

import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Pipe, wait
from pathlib import Path

import torch

from rampbert.config import load_config
from rampbert.studies.trials import Trial
from rampbert.training.signals import StopSignalHandler
from rampbert.utils.logging import log_info

POLL_SECONDS = 0.2
THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")


class Worker:
    """A process that runs worker.py. Its start-up output goes to `log_path`."""

    def __init__(self, log_path: Path, thread_count: int) -> None:
        self.connection, child_connection = Pipe()
        descriptor = child_connection.fileno()
        environment = os.environ | dict.fromkeys(THREAD_COUNT_VARIABLES, str(thread_count))
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))  # a notebook may have changed it
        with child_connection, log_path.open("ab") as log_file:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "rampbert.studies.worker", str(descriptor), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                pass_fds=[descriptor],
                env=environment,
                start_new_session=True,  # so that Ctrl-C reaches only the parent, and `kill` also ends loader workers
            )

    def submit(self, trial: Trial) -> None:
        with suppress(OSError):  # `receive_error` reports a process that has died
            self.connection.send(trial)

    def has_result(self) -> bool:
        return self.connection.poll() or self.process.poll() is not None  # its children may keep the pipe open

    def receive_error(self) -> str | None:
        """The cause of the submitted trial's failure; None if it finished or diverged."""
        with suppress(EOFError, OSError):
            if self.connection.poll():
                return self.connection.recv()
        if (status := self.process.wait()) < 0:
            return f"the worker process was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"the worker process exited with status {status}"

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.connection.close()


def run_trials(trials: list[Trial], jobs: int, on_result: Callable[[Trial, str | None], None]) -> None:
    """Train `jobs` trials at a time, in order, and call `on_result` with each one and the cause of its failure.

    After a stop signal, the runs in progress save a checkpoint, and KeyboardInterrupt or SystemExit is raised.
    """
    pending, thread_count = deque(trials), max(1, torch.get_num_threads() // jobs)
    workers: dict[int, Worker] = {}  # by worker index
    running: dict[int, Trial] = {}  # by worker index
    try:
        with StopSignalHandler() as signals:
            while (pending or running) and not signals.signal_number:
                for index in range(jobs):
                    if index not in running and pending:
                        trial = running[index] = pending.popleft()
                        trial.layout.path.mkdir(parents=True, exist_ok=True)
                        if index not in workers:
                            workers[index] = Worker(trial.layout.log_path, thread_count)
                        workers[index].submit(assign_device(trial, index))
                wait([workers[index].connection for index in running], POLL_SECONDS)
                for index in [index for index in running if workers[index].has_result()]:
                    error = workers[index].receive_error()
                    if error or not pending:  # a failure, such as a CUDA error, can leave the process unusable
                        workers.pop(index).kill()
                    if not (error and signals.signal_number):  # a job scheduler signals the workers too
                        on_result(running[index], error)
                    del running[index]
            if signal_number := signals.signal_number:
                _stop_workers([workers[index] for index in running])
                raise KeyboardInterrupt if signal_number == signal.SIGINT else SystemExit(128 + signal_number)
    finally:
        for worker in workers.values():
            worker.kill()


def assign_device(trial: Trial, worker_index: int) -> Trial:
    """With several GPUs and no index in `run.device`, give the workers the GPUs in turn."""
    if trial.config.run.device not in ("auto", "cuda") or (gpu_count := torch.cuda.device_count()) < 2:
        return trial
    return replace(trial, config=load_config(trial.config, {"run.device": f"cuda:{worker_index % gpu_count}"}))


def _stop_workers(workers: list[Worker]) -> None:
    log_info("stopping: the runs in progress are saving checkpoints, and the same command continues the study")
    for worker in workers:
        worker.process.terminate()
    for worker in workers:
        while not worker.has_result():
            worker.connection.poll(POLL_SECONDS)
