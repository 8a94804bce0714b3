"""Take training steps as one of many simulated ranks, and report each layout's collectives and memory.

    python -m benchmarks.layouts benchmarks/shapes/2b.yaml [--ranks 64] [--layouts fsdp tensor=8,fsdp] [OVERRIDES]

torch's fake process group moves no data, so the losses mean nothing. The tensors, the computation and the calls are
real. Each pipeline stage runs in its own process, as that stage's first rank.
"""

import argparse
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.isolate import run_in_subprocess
from rampbert.benchmarking.timing import create_synthetic_batches, randomize_shards
from rampbert.config import Config, load_config, parse_overrides
from rampbert.distributed.context import init_distributed
from rampbert.distributed.memory import estimate_memory
from rampbert.model.encoder import BERT
from rampbert.training.forward_sizes import select_forward_sizes
from rampbert.training.runtime import resolve_runtime
from rampbert.training.schedule.batch_sizes import BatchSizes
from rampbert.training.startup.resolution import create_model_config
from rampbert.training.startup.step_builder import build_train_step
from rampbert.utils.display import Table
from rampbert.utils.logging import log_info

DEFAULT_LAYOUTS = ["fsdp", "fsdp,muon", "tensor=8,fsdp", "tensor=8,sequence,fsdp", "pipeline=4", "tensor=4,pipeline=4"]
OPTION_OVERRIDES: dict[str, tuple[str, Any]] = {
    "fsdp": ("run.parallel", "fsdp"),
    "muon": ("train.optimizer", "Muon"),
    "recompute": ("run.recompute", True),
    "sequence": ("run.sequence_parallel", True),
    "tensor": ("run.tensor_parallel_size", 2),
    "pipeline": ("run.pipeline_parallel_size", 2),
}
COLLECTIVE_NAME = re.compile(r"all_?reduce|all_?gather|reduce_scatter|all_?to_?all|broadcast|send")


class CollectiveCounter(TorchDispatchMode):
    """Counts the calls of each collective, and the bytes of each call's largest tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(tensor_type, "to_local") for tensor_type in types):
            return NotImplemented  # a DTensor first turns the operation into local ones and collectives
        output = func(*args, **kwargs or {})
        if "c10d" in func.namespace and (match := COLLECTIVE_NAME.search(func.name())):
            name = match[0].replace("_", "")
            self.calls[name] += 1
            self.bytes[name] += max(leaf.nbytes for leaf in tree_leaves([args, output]) if torch.is_tensor(leaf))
        return output


def simulate_rank(config: Config, stage: int) -> dict[str, Any]:
    """Take two steps. Count the collectives of the second, and measure the peak memory of both."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    world_size = int(os.environ["WORLD_SIZE"])
    rank = stage * world_size // config.run.pipeline_parallel_size
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    distributed = init_distributed(config.run)
    runtime, model_config = (
        resolve_runtime(config.run, distributed=distributed),
        create_model_config(config, None, None),
    )
    with torch.device("meta"):
        model = BERT(model_config)
    sizes = select_forward_sizes(
        model, config, runtime, BatchSizes(np.array([config.train.max_batch_size]), np.array([2]))
    )
    estimate = estimate_memory(model_config, config, distributed.layout, sizes[0], runtime.device, runtime.dtype)[stage]
    batches = create_synthetic_batches(config.train, model_config.vocab_size, runtime)
    _import_lazy_modules()
    initial_bytes = _read_memory(runtime.device, "VmRSS")
    with build_train_step(model, runtime, config, sizes, {}, load_weights=randomize_shards) as train_step:
        if isinstance(train_step.parallel_model, torch.nn.parallel.DistributedDataParallel):
            train_step.parallel_model.register_comm_hook(None, _all_reduce_bucket)
        train_step(batches, config.train.max_batch_size)  # creates the optimizer's state, and DDP's final buckets
        with CollectiveCounter() as counter:
            train_step(batches, config.train.max_batch_size)
    measured_bytes = _read_memory(runtime.device, "VmHWM") - initial_bytes
    return {
        "layout": str(distributed.layout) + ", Muon" * (config.train.optimizer == "Muon"),
        "stage": stage,
        "forward_size": sizes[0],
        "planned_gb": estimate.total / 1e9,
        "measured_gb": measured_bytes / 1e9,
        "calls": dict(counter.calls),
        "bytes": dict(counter.bytes),
    }


def simulate_layout(config: Config, world_size: int) -> list[dict[str, Any]]:
    """The results of the first and the last stage."""
    # With a fixed threshold, glibc returns a freed tensor's memory at once, so the resident size follows the tensors.
    environment = {"WORLD_SIZE": str(world_size), "MALLOC_MMAP_THRESHOLD_": "16384"}
    with patch.dict(os.environ, environment):
        stages = sorted({0, config.run.pipeline_parallel_size - 1})
        return [run_in_subprocess(simulate_rank, config, stage) for stage in stages]


def _all_reduce_bucket(_: Any, bucket: torch.distributed.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP needs the tensor from the collective's future, which the fake process group leaves empty."""
    torch.distributed.all_reduce(bucket.buffer())
    future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def _import_lazy_modules() -> None:
    """So that their memory is not counted as the model's."""
    import torch._dynamo
    import torch.distributed.fsdp
    import torch.distributed.pipelining
    import torch.distributed.tensor.parallel  # noqa: F401


def _read_memory(device: torch.device, field: str) -> int:
    """On a GPU, the peak allocated so far. On a CPU, a field of the process's status."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--layouts", nargs="+", default=DEFAULT_LAYOUTS, help=f"of {', '.join(OPTION_OVERRIDES)}")
    args, override_arguments = parser.parse_known_args()
    rows = Table()
    for layout in args.layouts:
        options = [option.partition("=") for option in layout.split(",")]
        overrides = {OPTION_OVERRIDES[name][0]: value or OPTION_OVERRIDES[name][1] for name, _, value in options}
        config = load_config(
            args.config, overrides | parse_overrides(override_arguments) | {"train.total_microbatches": 1}
        )
        for result in simulate_layout(config, args.ranks):
            calls, sizes = result.pop("calls"), result.pop("bytes")
            rows.append(result | {name: f"{count}, {sizes[name] / 1e9:.2f} GB" for name, count in calls.items()})
            log_info(str(rows[-1]))
    print(rows)


if __name__ == "__main__":
    main()
