"""`rampbert bench`: time the training step at `train.max_batch_size`, on random token IDs."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch

from rampbert.benchmarking.meters import (
    create_energy_meter,
    get_peak_memory,
    measure_matmul_peak,
    read_synchronized_time,
)
from rampbert.config import Config, TrainConfig, load_config
from rampbert.data.corpus import open_corpus
from rampbert.data.masking import Batch, create_random_batch
from rampbert.data.tokenizer import load_tokenizer
from rampbert.distributed.context import init_distributed
from rampbert.distributed.layout import check_layout_divides_model
from rampbert.distributed.shards import get_local_shard
from rampbert.model.encoder import BERT, BERTConfig
from rampbert.model.flops import count_flops_per_token
from rampbert.model.loading import resolve_model_directory
from rampbert.training.forward_sizes import select_forward_sizes
from rampbert.training.runtime import Runtime, resolve_runtime
from rampbert.training.schedule.batch_sizes import BatchSizes
from rampbert.training.startup.backends import select_backends
from rampbert.training.startup.resolution import check_options, create_model_config
from rampbert.training.startup.step_builder import build_train_step
from rampbert.utils.device import configure_torch
from rampbert.utils.display import Report
from rampbert.utils.errors import OutOfMemoryError, UserError
from rampbert.utils.filesystem import PathLike
from rampbert.utils.logging import log_info

UNAVAILABLE = "unavailable"
MIN_SEARCH_TOKENS = 512  # per micro-batch


def bench(
    config: Config | PathLike, steps: int = 10, warmup: int = 2, search: bool = False, peak_tflops: float | None = None
) -> Report:
    """Time `steps` training steps after `warmup` warmup steps, and report throughput, memory, energy and MFU.

    With `search`, report the micro-batch size with the highest throughput. MFU (`share_of_peak`) is relative to
    `peak_tflops`, or to the measured matmul peak if that is None.
    """
    if not 1 <= warmup <= steps:
        raise UserError(f"--warmup ({warmup}) must be at least 1, for compilation, and at most --steps ({steps})")
    if peak_tflops is not None and not peak_tflops > 0:
        raise UserError(f"--peak-tflops must be positive, not {peak_tflops}")
    config = load_config(config, {"train.total_microbatches": 1})
    distributed = init_distributed(config.run)
    check_options(config, distributed.layout)
    if search and distributed.world_size > 1:
        raise UserError("--search finds the per-device batch size, so it requires a single process")
    runtime, model_config = resolve_runtime(config.run, distributed=distributed), _resolve_model_config(config)
    check_layout_divides_model(distributed.layout, model_config)

    time_steps = partial(_time_steps, model_config=model_config, runtime=runtime, steps=steps, warmup=warmup)
    results = list(_search_micro_batch_sizes(config, runtime, time_steps)) if search else [time_steps(config)]
    best = max(results, key=lambda result: result["tokens_per_s"])
    with configure_torch(runtime.device):
        peak_flops = peak_tflops * 1e12 if peak_tflops else measure_matmul_peak(runtime.device, runtime.dtype)
    flops_per_token = count_flops_per_token(model_config, config.train, best["forward_size"])
    flops = best["tokens_per_s"] * flops_per_token / distributed.world_size
    search_fields = ("micro_batch_size", "tokens_per_s", "peak_memory_mb")
    return Report(
        {"hardware": str(runtime), "seq_len": config.train.seq_len, "vocab_size": model_config.vocab_size}
        | best
        | {"tflops": flops / 1e12, "peak_tflops": peak_flops / 1e12, "share_of_peak": flops / peak_flops}
        | {"peak_from": "--peak-tflops" if peak_tflops else "a large matrix product"}
        | ({"search": [{name: result[name] for name in search_fields} for result in results]} if search else {})
    )


def create_synthetic_batches(config: TrainConfig, vocab_size: int, runtime: Runtime) -> Iterator[Batch]:
    """Return an infinite iterator of this rank's local micro-batches, in host memory like the dataloader's."""
    local_size = -(-config.micro_batch_size // runtime.distributed.data_parallel_size)
    return cycle([create_random_batch(config, vocab_size, local_size) for _ in range(4)])


@torch.no_grad()
def randomize_shards(model: BERT) -> None:
    """Weights of a realistic scale, which is all that timing needs."""
    for name, parameter in model.named_parameters():
        get_local_shard(parameter).normal_(float(name.endswith("norm.weight")), model.config.init_std)


def _resolve_model_config(config: Config) -> BERTConfig:
    """Take the vocabulary size from the tokenizer if one already exists. Never preprocesses `data.sources`."""
    data, tokenizer = config.data, None
    if config.model.init_from:
        return create_model_config(config, None, resolve_model_directory(config.model.init_from))
    if data.tokenizer or data.train_path or data.mix:
        tokenizer = load_tokenizer(data.tokenizer) if data.tokenizer else open_corpus(data).tokenizer
    return create_model_config(config, tokenizer, None)


def _time_steps(config: Config, model_config: BERTConfig, runtime: Runtime, steps: int, warmup: int) -> dict[str, Any]:
    train, device = config.train, runtime.device
    with ExitStack() as exit_stack:
        exit_stack.enter_context(configure_torch(device, config.run.deterministic))
        torch.manual_seed(train.seed)
        with torch.device("meta" if runtime.distributed.layout.is_sharded else "cpu"):
            model, batch_sizes = BERT(model_config), BatchSizes(np.array([train.max_batch_size]), np.array([steps]))
        parameter_count = sum(parameter.numel() for parameter in model.parameters())
        forward_sizes = select_forward_sizes(model, config, runtime, batch_sizes)
        backends = select_backends(config, runtime, model_config, forward_sizes[0])
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        train_step = exit_stack.enter_context(
            build_train_step(model, runtime, config, forward_sizes, backends, load_weights=randomize_shards)
        )
        batches = create_synthetic_batches(train, model_config.vocab_size, runtime)
        read_joules, seconds, joules = create_energy_meter(device), [], []
        for _ in range(warmup + steps):
            start_time = read_synchronized_time(device)
            train_step(batches, train.max_batch_size)
            seconds.append(read_synchronized_time(device) - start_time)
            joules.append(read_joules() if read_joules else 0.0)

    step_seconds, total_joules = np.array(seconds[warmup:]), sum(joules[warmup:])
    sequences_per_s = train.max_batch_size / step_seconds.mean().item()
    return {
        "parameters": parameter_count,
        "kernels": ", ".join(f"{name}: {backend}" for name, backend in backends.items()),
        "micro_batch_size": train.micro_batch_size,
        "forward_size": forward_sizes[0],
        "batch_size": train.max_batch_size,
        "step_ms_mean": 1e3 * step_seconds.mean().item(),
        "step_ms_p50": 1e3 * np.percentile(step_seconds, 50).item(),
        "step_ms_p95": 1e3 * np.percentile(step_seconds, 95).item(),
        "sequences_per_s": sequences_per_s,
        "tokens_per_s": sequences_per_s * train.seq_len,
        "peak_memory_mb": get_peak_memory(device) / 1e6,
        "compile_s": max(0.0, seconds[0] - np.median(step_seconds).item()) if runtime.compiled else 0.0,
        "joules_per_step": total_joules / steps if total_joules else UNAVAILABLE,
        "watts": total_joules / step_seconds.sum().item() if total_joules else UNAVAILABLE,
    }


def _search_micro_batch_sizes(config: Config, runtime: Runtime, time_steps: Callable) -> Iterator[dict[str, Any]]:
    """Double the micro-batch size until memory runs out, or two consecutive sizes are slower than the best."""
    max_size, is_cpu = config.train.max_batch_size, runtime.device.type == "cpu"
    sizes = [max_size >> n for n in reversed(range(max_size.bit_length())) if max_size % (1 << n) == 0]
    sizes = [size for size in sizes if size * config.train.seq_len >= MIN_SEARCH_TOKENS] or [max_size]
    host_memory_mb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e6
    throughputs: list[float] = []
    for size in sizes:
        try:
            overrides = {"train.micro_batch_size": size, "train.per_device_batch_size": None}
            overrides |= {"train.max_batch_size": max_size, "run.max_rows_per_pass": size}
            result = time_steps(load_config(config, overrides))
        except OutOfMemoryError:
            if not throughputs:
                raise
            return log_info(f"micro-batch {size}: out of memory")
        log_info(f"micro-batch {size}: {result['tokens_per_s']:,.0f} tok/s")
        yield result
        throughputs.append(result["tokens_per_s"])
        # On a CPU the OOM killer ends the process without an exception, so stop before the next size can trigger it.
        if (is_cpu and 2.5 * result["peak_memory_mb"] > host_memory_mb) or max(throughputs[-2:]) < max(throughputs):
            return
