"""`run.cuda_graph`: capture a forward-backward pass once, and replay it with a single launch.

A small model's kernels take less time than Python needs to launch them. A replay repeats only the GPU's work: it reads
its inputs from static tensors and accumulates into static gradients, and the model's Python does not run again.
So a pass is captured only if it leaves that Python's state unchanged, and again if a callback changes the state.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rampbert.training.forward_sizes import preserve_buffers
from rampbert.training.python_state import Snapshot, find_changed_path, take_snapshot
from rampbert.utils.logging import log_info

MAX_CAPTURE_COUNT = 4  # of each shape; a capture takes as long as many passes


class CapturedPass(NamedTuple):
    graph: torch.cuda.CUDAGraph
    static_inputs: dict[str, Tensor]
    static_output: Tensor


class CudaGraphRunner:
    """Wraps `run_forward_backward`, with a graph for each input shape. Capturing leaves the gradients unchanged."""

    def __init__(self, run_forward_backward: Callable[..., Tensor], model: nn.Module) -> None:
        self.run_forward_backward, self.model = run_forward_backward, model
        self.passes: dict[tuple[torch.Size, ...], CapturedPass] = {}
        self.snapshot: Snapshot = {}  # at the latest capture
        self.is_enabled, self.invalidation_count = True, 0
        # The graphs can share their memory, because one runs at a time and its output is copied at once.
        self.stream, self.memory_pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def __call__(self, **inputs: Tensor) -> Tensor:
        shapes = tuple(tensor.shape for tensor in inputs.values())
        if self.is_enabled and shapes not in self.passes:
            self._capture(shapes, {name: tensor.clone() for name, tensor in inputs.items()})
        if not self.is_enabled:
            return self.run_forward_backward(**inputs)
        graph, static_inputs, static_output = self.passes[shapes]
        for name, tensor in inputs.items():
            static_inputs[name].copy_(tensor)
        graph.replay()
        return static_output.clone()

    def drop_stale_graphs(self) -> None:
        """Between steps: drop the graphs if the model's Python state is not the captured one."""
        if self.passes and (path := find_changed_path(self.snapshot, take_snapshot(self.model))):
            self._drop_graphs()
            self.model.zero_grad()  # or the optimizer would still update a parameter that is now frozen
            self.invalidation_count += 1
            if self.invalidation_count >= MAX_CAPTURE_COUNT:
                self._disable(f"the model keeps changing between steps, most recently {path}")

    def _drop_graphs(self) -> None:
        torch.cuda.synchronize()
        self.passes.clear()
        self.memory_pool = torch.cuda.graph_pool_handle()  # a pool cannot be reused once its graphs are gone

    def _disable(self, reason: str) -> None:
        log_info(f"the CUDA graph is off, which slows a small model: {reason}")
        self._drop_graphs()
        self.is_enabled = False

    def _capture(self, shapes: tuple[torch.Size, ...], inputs: dict[str, Tensor]) -> None:
        inputs["loss_weight"].zero_()  # so that the warmup runs add nothing to the gradients
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream), preserve_buffers(self.model):
            failure_reason = self._get_capture_failure_reason(inputs)
        torch.cuda.current_stream().wait_stream(self.stream)
        if failure_reason:
            return self._disable(failure_reason)
        graph = torch.cuda.CUDAGraph()
        # "thread_local", because a loader may pin memory on another thread during the capture.
        with torch.cuda.graph(graph, self.memory_pool, self.stream, capture_error_mode="thread_local"):
            self.passes[shapes] = CapturedPass(graph, inputs, self.run_forward_backward(**inputs))
        self.snapshot = take_snapshot(self.model)

    def _get_capture_failure_reason(self, inputs: dict[str, Tensor]) -> str | None:
        """The first warmup run compiles and allocates the gradients. The second must reproduce its output."""
        with torch.random.fork_rng([torch.cuda.current_device()]):
            first_output = self.run_forward_backward(**inputs)
        with torch.random.fork_rng([torch.cuda.current_device()]):
            snapshot = take_snapshot(self.model, include_rngs=True)
            try:
                with _raise_on_host_sync():
                    second_output = self.run_forward_backward(**inputs)
            except RuntimeError as error:
                if "synchronizing" not in str(error):
                    raise
                return "the model synchronizes with the host during a pass"
            if path := find_changed_path(snapshot, take_snapshot(self.model, include_rngs=True)):
                return f"a pass changes {path}, and a replay would not"
        if torch.equal(first_output, second_output):
            return None
        return "two warmup runs with identical inputs and RNG state returned different losses"


@contextmanager
def _raise_on_host_sync() -> Iterator[None]:
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
