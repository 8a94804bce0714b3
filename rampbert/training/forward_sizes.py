"""The sizes of a run's forward passes, in sequences per rank. They change speed and memory use, not the result.

A step's micro-batches are concatenated, and split into passes of a few fixed sizes, largest first. Throughput rises
with the size until the device is saturated, so the largest size is the one that saturates it, or the largest that fits.
"""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from rampbert.config import Config
from rampbert.data.masking import Batch, create_random_batch, get_max_predictions_per_seq
from rampbert.distributed.context import DistributedContext
from rampbert.distributed.memory import estimate_memory
from rampbert.distributed.parallelize import parallelize_model
from rampbert.model.encoder import BERT
from rampbert.training.runtime import Runtime
from rampbert.training.schedule.batch_sizes import BatchSizes
from rampbert.utils.errors import UserError

# Tokens × d_model of a pass past which throughput no longer rises. Timing it in each run would cost a compilation for
# each candidate, and make the rounding depend on the machine's load.
SATURATING_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 25}
MAX_CPU_LOGITS = 1 << 25  # a host has no out-of-memory error to find its limit by
MEMORY_MARGIN = 1.5  # a trial pass is this much larger, for validation and the other sizes' CUDA graphs
USABLE_FRACTION = 0.9  # of the free memory, for an estimate; the rest is for NCCL, temporaries and fragmentation
OPTIMIZER_BYTES_PER_PARAMETER = 12  # its state and its temporary tensors
PASSES_PER_STAGE = 4  # with fewer in a step, a pipeline's stages would idle for over a fifth of it

type ForwardSizes = list[int]  # descending


def select_pipeline_sizes(sequence_count: int, sizes: ForwardSizes, stage_count: int) -> ForwardSizes:
    """The sizes that give each of several stages enough passes; or else the smallest."""
    min_pass_count = stage_count * PASSES_PER_STAGE if stage_count > 1 else 0
    return [size for size in sizes if size * min_pass_count <= sequence_count] or sizes[-1:]


def split_into_passes(sequence_count: int, sizes: ForwardSizes, is_split_required: bool = False) -> list[int]:
    """The size of each pass. With `is_split_required`, there are at least two if `sizes` allows it."""
    passes: list[int] = []
    remaining = sequence_count
    for size in sizes:
        if not (is_split_required and size == sequence_count):
            passes += [size] * (remaining // size)
            remaining %= size
    return passes + [remaining] * (remaining > 0)


def describe_forward_conditions(config: Config, runtime: Runtime) -> dict[str, Any]:
    """What the sizes depend on, besides what a resume cannot change."""
    keys = {name: getattr(config.run, name) for name in ("max_rows_per_pass", "recompute", "parallel")}
    if config.run.model_parallel_size > 1:
        keys["layout"] = str(runtime.distributed.layout)
    return keys | {"gpu": runtime.gpu_name, "ranks": runtime.distributed.data_parallel_size}


def select_forward_sizes(
    model: BERT, config: Config, runtime: Runtime, batch_sizes: BatchSizes, record: dict[str, Any] | None = None
) -> ForwardSizes:
    """The sizes that the run's steps use: the same on every rank, and as in run.json (`record`) if nothing changed."""
    stored = record.get("forward") if record else None
    if stored and stored["conditions"] == describe_forward_conditions(config, runtime):
        return stored["sizes"]
    train, local_size = config.train, -(-config.train.micro_batch_size // runtime.distributed.data_parallel_size)
    step_multiples = batch_sizes.list_sizes(train) // train.micro_batch_size
    merged_limit = min(_get_saturating_size(model, config, runtime), local_size * int(step_multiples.max()))
    if record and not stored:  # format 1 never merged micro-batches, and dropout and `negatives` sample by pass
        merged_limit = local_size

    candidates = [size for size in range(1, local_size + 1) if local_size % size == 0]
    while candidates[-1] * 2 <= merged_limit:
        candidates.append(candidates[-1] * 2)
    candidates = [size for size in reversed(candidates) if size <= (config.run.max_rows_per_pass or size)]
    largest = next((size for size in candidates if _fits_in_memory(model, config, runtime, size)), 1)
    largest = -int(runtime.distributed.all_reduce_max(-largest)[0])

    merged_sizes = [size for size in candidates if local_size < size <= largest]
    sizes = [*merged_sizes[:: 2 if runtime.compiled else 1], min(largest, local_size)]  # each costs a compilation
    stage_count = runtime.distributed.layout.pipeline_size
    if stage_count > 1:  # a step of one micro-batch also needs several passes for each stage
        pipelined_size = next((size for size in candidates if size * stage_count * PASSES_PER_STAGE <= local_size), 1)
        sizes += [pipelined_size] * (pipelined_size < sizes[-1])
    if batch_sizes.is_adaptive:  # the noise scale needs two passes, also in a step of one micro-batch
        if local_size == 1:
            raise UserError("an adaptive batch size needs a train.micro_batch_size of at least 2 for each rank")
        sizes += [size for size in candidates if size < sizes[-1] == local_size][:1]
    return _select_used_sizes(sizes, (local_size * step_multiples).tolist(), stage_count)


@contextmanager
def preserve_model_state(model: nn.Module, runtime: Runtime) -> Iterator[None]:
    """Undo what a pass that belongs to no step does to the RNG and to the model's buffers."""
    with preserve_buffers(model), torch.random.fork_rng([runtime.device] if runtime.device.type == "cuda" else []):
        yield


@contextmanager
def preserve_buffers(model: nn.Module) -> Iterator[None]:
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    yield
    for name, buffer in buffers.items():
        model.get_buffer(name).copy_(buffer)


def _select_used_sizes(sizes: ForwardSizes, sequence_counts: Iterable[int], stage_count: int) -> ForwardSizes:
    splits = (
        split_into_passes(count, select_pipeline_sizes(count, sizes, stage_count), is_required)
        for count in sequence_counts
        for is_required in (False, True)
    )
    return sorted({size for split in splits for size in split}, reverse=True)


def _get_saturating_size(model: BERT, config: Config, runtime: Runtime) -> int:
    train, predictions = config.train, get_max_predictions_per_seq(config.train)
    size = SATURATING_ELEMENTS[runtime.device.type] // (train.seq_len * model.config.d_model)
    if train.negatives:  # each label of a pass is a candidate for all its predictions, so the cost is quadratic
        return min(size, train.negatives // predictions)
    return (
        size if runtime.device.type == "cuda" else min(size, MAX_CPU_LOGITS // (predictions * model.config.vocab_size))
    )


def _fits_in_memory(model: BERT, config: Config, runtime: Runtime, size: int) -> bool:
    """Try an uncompiled pass, which needs more memory than a compiled one, with the optimizer's memory reserved.

    A model on the meta device, or one that is about to be sharded, is estimated instead.
    """
    if runtime.device.type != "cuda":
        return True
    if (layout := runtime.distributed.layout).is_sharded or model.head.bias.is_meta:
        stages = estimate_memory(
            model.config, config, layout, round(size * MEMORY_MARGIN), runtime.device, runtime.dtype
        )
        return max(stage.total for stage in stages) < USABLE_FRACTION * torch.cuda.mem_get_info(runtime.device)[0]
    reserved_bytes = sum(map(torch.numel, model.parameters())) * OPTIMIZER_BYTES_PER_PARAMETER
    with (
        preserve_model_state(model.to(runtime.device).train(), runtime),
        parallelize_model(model, DistributedContext(), compiled=False, recompute=config.run.recompute),
    ):
        batch = create_random_batch(config.train, model.config.vocab_size, round(size * MEMORY_MARGIN))
        try:
            _run_trial_pass(model, runtime, batch, reserved_bytes)
            fits = True
        except torch.OutOfMemoryError:
            fits = False
    model.zero_grad()
    gc.collect()  # the exception's traceback holds the activations
    torch.cuda.empty_cache()
    return fits


def _run_trial_pass(model: BERT, runtime: Runtime, batch: Batch, reserved_bytes: int) -> None:
    _reserved = torch.empty(reserved_bytes, dtype=torch.uint8, device=runtime.device)
    with runtime.autocast():
        output = model(**runtime.move_to_device(batch))
    (output["loss"] if isinstance(output, dict) else output).backward()
