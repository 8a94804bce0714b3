"""A worker process of pool.py: it trains the trials that it receives, and replies None or the cause of a failure."""

import gc
import os
import signal
import sys
import threading
import time
import traceback
from importlib import import_module
from multiprocessing.connection import Connection

import torch

from rampbert.studies.trials import Trial
from rampbert.training.trainer import Trainer
from rampbert.utils.device import resolve_device
from rampbert.utils.errors import Diverged, UserError
from rampbert.utils.filesystem import write_text
from rampbert.utils.logging import log_info

PARENT_POLL_SECONDS = 0.2


def serve_trials(connection: Connection, parent_pid: int) -> None:
    """Train until the parent kills this process, or exits."""
    threading.Thread(target=_exit_with_parent, args=[parent_pid], daemon=True).start()
    import_module("torch._dynamo")  # an optimizer imports it, which would add seconds to only the first run's time
    while True:
        trial: Trial = connection.recv()
        try:
            _train_trial(trial)
        except Exception as error:
            traceback.print_exc()
            connection.send(str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}")
        else:
            gc.collect()
            torch.cuda.empty_cache()  # other workers share the GPU
            connection.send(None)


def _train_trial(trial: Trial) -> None:
    with trial.layout.log_path.open("ab") as log_file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log_file.fileno(), stream.fileno())
    resolve_device(trial.config.run.device)  # creates the CUDA context before the run's clock starts
    trainer = Trainer(trial.config)
    if trainer.setup.data_fingerprint != trial.data_fingerprint:
        raise UserError("the data changed after the study started; run the study again")
    try:
        if not trainer.train().finished:
            raise UserError("the run was stopped by a signal")
    except Diverged as error:
        log_info(str(error))
        write_text(trial.layout.divergence_path, f"{error}\n")


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(PARENT_POLL_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)  # the group that this process leads also has its loader workers


if __name__ == "__main__":
    serve_trials(Connection(int(sys.argv[1])), int(sys.argv[2]))
