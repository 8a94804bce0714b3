"""Measure the throughput of many contenders on one GPU: compile them concurrently, then time them one at a time.

Each contender has a process that runs two trainings. The first takes one step, only to compile. It discards its
activations, so that a dozen fit in GPU memory at once. The second is the measurement: it reuses the compiled code, and
waits before its first step, with only its weights on the GPU, until every other process is idle.
"""

import gc
import os
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any
from unittest.mock import patch

import torch
import torch._dynamo
import torch._functorch.config
from torch import Tensor

from benchmarks.contenders import Contender
from benchmarks.isolate import Worker
from benchmarks.report import Row, capture_error
from benchmarks.throughput import WARMUP_STEPS, intercept_steps, measure_throughput
from rampbert.config import Config, load_config
from rampbert.training import forward_sizes
from rampbert.training.schedule import StepHyperparameters

# Without these limits, each process would start a thread and a compiler process for every core.
WORKER_ENVIRONMENT = {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "4"}
COMPILE_MICRO_BATCHES = 4  # `sparse_prediction` recompiles when the number of masked tokens first changes
MEASUREMENT_TIMEOUT_SECONDS = 90


class _CompilationFinished(Exception):
    """Ends the first training run, before it saves a checkpoint."""


def measure_contenders(
    configs: dict[str, Config], names: list[str], compile_deadline: float, deadline: float
) -> Iterator[Row]:
    """Yield a row for each case in `configs` and each contender in `names`. Deadlines are `time.monotonic()` values."""
    with ExitStack() as exit_stack:
        started: list[tuple[Row, Worker]] = []
        for case, config in configs.items():
            for contender in map(Contender.parse, names):
                row = {"case": case, "contender": contender.name, "is_baseline": contender.is_baseline}
                if skip_reason := contender.find_skip_reason(has_gpu=config.run.device != "cpu"):
                    yield row | {"skipped": skip_reason}
                    continue
                with patch.dict(os.environ, WORKER_ENVIRONMENT | dict(os.environ)):
                    worker = Worker(_compile_and_measure, contender.name, config)
                exit_stack.callback(worker.kill)
                started.append((row, worker))

        compiled: list[tuple[Row, Worker]] = []
        for row, worker in started:
            row |= capture_error(partial(worker.receive, compile_deadline - time.monotonic()))
            if "error" in row:
                worker.kill()
                yield row
            else:
                compiled.append((row, worker))

        for row, worker in compiled:
            row |= capture_error(partial(worker.resume, min(MEASUREMENT_TIMEOUT_SECONDS, deadline - time.monotonic())))
            worker.kill()
            yield row


def _compile_and_measure(parent_connection: Connection, name: str, config: Config) -> Row:
    start_time, counters = time.monotonic(), torch._dynamo.utils.counters
    compilation: Row = {}
    graph_counts: list[int] = []  # before each step

    def wait_before_first_step(step: StepHyperparameters | None) -> None:
        graph_counts.append(counters["stats"]["unique_graphs"])
        if step and step.step == 1:
            gc.collect()
            torch.cuda.empty_cache()
            parent_connection.send(compilation | {"compile_s": round(time.monotonic() - start_time)})
            parent_connection.recv()
            if torch.cuda.is_initialized():
                torch.cuda.reset_peak_memory_stats()

    with (
        # A lazy compilation of the backward pass would hold a whole graph's activations until it ends.
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        # The trial pass would measure the memory that the other processes leave, not that of an idle GPU.
        patch.object(forward_sizes, "_fits_in_memory", lambda *_: True),
    ):
        try:
            _compile_step(name, config)
        except Exception:  # if the cause is the other processes' memory, the measurement can still compile
            compilation["compile_error"] = traceback.format_exc().strip()
        with intercept_steps(wait_before_first_step):
            result = measure_throughput(name, config)
    late_graph_count = graph_counts[-1] - graph_counts[WARMUP_STEPS]  # compiled during the timed steps
    return result | {"graph_breaks": len(counters["graph_break"]), "late_compiles": late_graph_count}


def _compile_step(name: str, config: Config) -> None:
    batch_size = min(config.train.max_batch_size, COMPILE_MICRO_BATCHES * config.train.micro_batch_size)
    overrides = {"train.max_batch_size": batch_size, "train.train_workers": 0, "run.cuda_graph": False}
    with ExitStack() as exit_stack, suppress(_CompilationFinished):

        def stop_after_first_step(step: StepHyperparameters | None) -> None:
            if not step or step.step > 1:
                raise _CompilationFinished
            # Not earlier, because `run.kernels=auto` checks gradients.
            exit_stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_discard_values, _allocate_tensor))

        with intercept_steps(stop_after_first_step):
            measure_throughput(name, load_config(config, overrides))


def _discard_values(tensor: Tensor) -> Any:
    """Integer tensors are kept, because they may be indices."""
    if not tensor.is_floating_point():
        return tensor
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _allocate_tensor(saved: Any) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    shape, stride, dtype, device = saved
    return torch.empty_strided(shape, stride, dtype=dtype, device=device)
