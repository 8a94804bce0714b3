"""One optimizer step over any number of micro-batches. With a fused optimizer, nothing here waits for the device."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rampbert.config import Config, TrainConfig
from rampbert.data.masking import Batch, get_max_predictions_per_seq
from rampbert.distributed.gradient_reducer import GradientReducer
from rampbert.distributed.parallelize import set_gradient_sync
from rampbert.distributed.shards import get_local_shard
from rampbert.metrics.gradient_noise_scale import GradientNoiseScale
from rampbert.model.encoder import BERT
from rampbert.model.fp8 import Fp8Model
from rampbert.model.quantization import FakeQuantizer, is_quantized_at
from rampbert.optim.fp8_scaler import Fp8Scaler
from rampbert.optim.loss_scaler import LossScaler
from rampbert.optim.lr_scheduler import scale_for_batch_size
from rampbert.optim.optimizer_state import get_optimizer_state, load_optimizer_state
from rampbert.optim.optimizers import get_optimizer_and_scheduler
from rampbert.training.cuda_graph import CudaGraphRunner
from rampbert.training.divergence import DivergenceDetector
from rampbert.training.forward_sizes import ForwardSizes, preserve_model_state, split_into_passes
from rampbert.training.runtime import Runtime
from rampbert.utils.errors import UserError

type OptimizerFunction = Callable[[BERT, TrainConfig], tuple[Optimizer, LRScheduler]]
RESERVED_METRIC_NAME = re.compile(
    r"step|sequences|tokens|batch_size|lr|mask_prob|grad_norm|skipped_steps|fp8_saturations|noise_scale|tokens_per_s"
    r"|elapsed_s|(val|test)_.*"
)


class GradientStatistics(NamedTuple):
    """What `forward_backward` measured, as scalars on the device. Each is reduced over the ranks."""

    losses: dict[str, Tensor]  # means over the masked tokens
    token_count: Tensor  # of masked tokens
    grad_norm: Tensor  # of the mean loss's gradient
    gradient_scale: Tensor  # each `.grad` holds that gradient times this factor
    noise_scale: Tensor | None


class TrainStep:
    """Call it to take a step: `forward_backward`, then `optimizer_step`.

    `model` is the plain model, and `parallel_model` the module that `parallelize_model` made of it.
    """

    is_sharded = False  # true in the subclasses of sharded_step.py

    def __init__(
        self,
        model: BERT,
        parallel_model: nn.Module,
        runtime: Runtime,
        config: Config,
        forward_sizes: ForwardSizes,
        get_optimizer_and_scheduler: OptimizerFunction = get_optimizer_and_scheduler,
        fp8: Fp8Model | None = None,
        gradient_reducer: GradientReducer | None = None,
        quantizer: FakeQuantizer | None = None,
    ) -> None:
        self.model, self.parallel_model, self.runtime, self.config = model, parallel_model, runtime, config.train
        self.optimizer, self.lr_scheduler = get_optimizer_and_scheduler(model, replace(config.train))
        self.data_parallel_size, self.forward_sizes = runtime.distributed.data_parallel_size, forward_sizes
        self.loss_scaler = LossScaler(runtime.dtype == torch.float16).to(runtime.device)
        self.fp8_scaler = Fp8Scaler(fp8, runtime.distributed) if fp8 else None
        self.divergence_detector = DivergenceDetector(config.run.divergence_margin).to(runtime.device)
        self.noise_scale = GradientNoiseScale().to(runtime.device)
        self.eval_model: nn.Module = model
        self.loss_names: list[str] = []
        self.run_forward_backward: Callable[..., Tensor] = partial(
            _run_forward_backward, parallel_model, runtime, self.loss_names
        )
        self.gradient_reducer, self.quantizer = gradient_reducer, quantizer
        self.cuda_graph = CudaGraphRunner(self.run_forward_backward, model) if runtime.use_cuda_graph else None
        self.run_forward_backward = self.cuda_graph or self.run_forward_backward
        self.optimizer.zero_grad()
        self.uses_warmup = runtime.use_cuda_graph or bool(fp8) or (runtime.compiled and len(forward_sizes) > 1)
        self.needs_warmup = self.uses_warmup

    def __call__(
        self, micro_batches: Iterator[Batch], batch_size: int, measure_noise: bool = False
    ) -> dict[str, Tensor]:
        """Train on the next `batch_size` sequences, counted over all ranks. Return scalar metrics, on the device."""
        statistics = self.forward_backward(micro_batches, batch_size, measure_noise)
        with scale_for_batch_size(self.optimizer, self.config, batch_size):
            return self.optimizer_step(statistics)

    def forward_backward(
        self, micro_batches: Iterator[Batch], batch_size: int, measure_noise: bool = False
    ) -> GradientStatistics:
        """Accumulate the gradient of the loss summed over all masked tokens, and all-reduce it.

        The noise scale needs the gradient of a first pass. Where that has a cost, only `measure_noise` pays it: a step
        of one pass is split, and a sharded model, whose gradients are partial until reduced, reduces them once more.
        """
        count = batch_size // self.config.micro_batch_size
        if len(step_micro_batches := list(islice(micro_batches, count))) < count:
            raise UserError("the data loader ended before the run's budget; it must yield every micro-batch of the run")
        batches = self._split_into_passes(step_micro_batches, measure_noise)
        sharded = self.is_sharded
        measure_noise = len(batches) > 1 and (measure_noise or not sharded)

        # The number of masked tokens is known only after the last pass, so the loss is divided by its upper bound.
        max_token_count, loss_scale = batch_size * get_max_predictions_per_seq(self.config), self.loss_scaler.scale
        loss_weight = loss_scale / max_token_count
        if self.needs_warmup:
            with self._activate_fp8(loss_weight, is_calibration=True):
                self._warm_up(step_micro_batches[0])
        sums: Any = 0  # the masked-token count, then each summed loss
        first_pass_sums: list[Tensor] = []  # its squared gradient norm and its token count
        with self._activate_fp8(loss_weight):
            for number, batch in enumerate(batches, start=1):
                is_measured = measure_noise and number == 1
                set_gradient_sync(self.parallel_model, enabled=number == len(batches) or (is_measured and sharded))
                sums = sums + self.run_forward_backward(loss_weight=loss_weight, **batch)
                if is_measured:
                    first_pass_sums = [self._compute_first_pass_squared_grad_norm() / loss_weight**2, sums[0]]
            if self.gradient_reducer:
                self.gradient_reducer.all_reduce()

        # Under DDP every rank holds the full gradient, so its squared norm is divided before the all-reduce.
        replica_count = 1 if sharded else self.data_parallel_size
        local = torch.stack([self._compute_squared_grad_norm() / replica_count, *sums, *first_pass_sums])
        reduced, first_pass_reduced = self.runtime.distributed.all_reduce(local).tensor_split([1 + len(sums)])
        squared_norm, token_count, *loss_sums = reduced

        losses = {
            name: total / token_count.clamp(min=1) for name, total in zip(self.loss_names, loss_sums, strict=True)
        }
        gradient_scale = loss_scale * token_count.clamp(min=1) / (max_token_count * self.data_parallel_size)
        grad_norm, noise_scale = squared_norm.sqrt() / gradient_scale, None
        if first_pass_sums:
            # Under DDP each rank's first pass is a sample of its own. Sharded, they are averaged into a larger one.
            first_squared_norm, first_token_count = first_pass_reduced / replica_count
            mean_squared_norm = first_squared_norm * (self.data_parallel_size / replica_count / first_token_count) ** 2
            first_batch_size = batch_size * first_token_count / token_count
            noise_scale = self.noise_scale.update(mean_squared_norm, first_batch_size, grad_norm**2, batch_size)
        return GradientStatistics(losses, token_count, grad_norm, gradient_scale, noise_scale)

    def optimizer_step(self, statistics: GradientStatistics) -> dict[str, Tensor]:
        """Unscale and clip the gradients, and update the weights unless the loss or a gradient is not finite."""
        loss, grad_norm = statistics.losses["loss"], statistics.grad_norm
        is_finite = (loss + grad_norm).isfinite()
        divisor = statistics.gradient_scale * (grad_norm / (self.config.max_grad_norm or torch.inf)).clamp(min=1)
        if self.optimizer.defaults.get("fused"):
            # As with GradScaler, the fused kernel divides the gradients, or skips the step, on the device.
            vars(self.optimizer).update(grad_scale=divisor, found_inf=(~is_finite).float())
            self._step_optimizer()
        elif is_finite:
            torch._foreach_div_(self._get_gradients(), divisor)
            self._step_optimizer()
        if self.cuda_graph and self.cuda_graph.is_enabled:  # a replay accumulates into static tensors
            torch._foreach_zero_(self._get_gradients())
        else:
            self.model.zero_grad()

        is_scale_overflow = self.loss_scaler.update(loss, is_finite)
        self.divergence_detector.update(loss, statistics.token_count, is_finite, is_scale_overflow)
        metrics = statistics.losses | {
            "grad_norm": grad_norm,
            "skipped_steps": self.divergence_detector.skipped_steps.clone(),
        }
        if self.fp8_scaler:
            metrics["fp8_saturations"] = self.fp8_scaler.saturation_count.clone()
        return metrics if statistics.noise_scale is None else metrics | {"noise_scale": statistics.noise_scale}

    def check_for_model_changes(self) -> None:
        """Call it after the user's code has had access to the model, so that no CUDA graph replays a stale one."""
        if self.cuda_graph:
            self.cuda_graph.drop_stale_graphs()

    def update_quantization(self, budget_fraction: float) -> None:
        """Enable fake quantization only in the final `train.quantization_frac`. Until the first call it is enabled."""
        is_enabled = is_quantized_at(budget_fraction, self.config.quantization_frac)
        if self.quantizer and self.quantizer.is_enabled != is_enabled:
            self.quantizer.is_enabled, self.needs_warmup = is_enabled, self.uses_warmup
            self.check_for_model_changes()

    def state_dict(self) -> dict[str, Tensor]:
        """Every tensor but the weights, under keys of the form "COMPONENT/NAME"."""
        states = {name: component.state_dict() for name, component in self._get_tensor_components().items()}
        states["optimizer"] = get_optimizer_state(self.model, self.optimizer)
        return {f"{name}/{key}": tensor for name, state in states.items() for key, tensor in state.items()}

    def load_state_dict(self, state: dict[str, Tensor], optimizer_only: bool = False) -> None:
        def select_state(name: str) -> dict[str, Tensor]:
            return {key.partition("/")[2]: tensor for key, tensor in state.items() if key.startswith(f"{name}/")}

        load_optimizer_state(self.model, self.optimizer, select_state("optimizer"))
        for name, component in {} if optimizer_only else self._get_tensor_components().items():
            component.load_state_dict(select_state(name))

    def _get_tensor_components(self) -> dict[str, nn.Module]:
        names = "loss_scaler", "fp8_scaler", "divergence_detector", "noise_scale"
        return {name: component for name in names if (component := getattr(self, name))}

    def _activate_fp8(self, loss_weight: Tensor, is_calibration: bool = False) -> AbstractContextManager[None]:
        return self.fp8_scaler.activate(loss_weight, is_calibration) if self.fp8_scaler else nullcontext()

    def _get_gradients(self) -> list[Tensor]:
        return [get_local_shard(parameter.grad) for parameter in self.model.parameters() if parameter.grad is not None]

    def _step_optimizer(self) -> None:
        self.optimizer.step()

    def _compute_first_pass_squared_grad_norm(self) -> Tensor:
        return self._compute_squared_grad_norm()

    def _compute_squared_grad_norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm(self._get_gradients(), foreach=True) ** 2

    def _split_into_passes(self, micro_batches: Iterable[Batch], is_split_required: bool) -> list[Batch]:
        """The batch of each forward-backward pass, on the device."""
        batches: list[Batch] = []
        # A loader of the user's own may vary the sequence length, and such micro-batches cannot be concatenated.
        for _, group in groupby(micro_batches, lambda batch: {name: batch[name].shape[1:] for name in batch}):
            parts = list(group)
            merged = self.runtime.move_to_device({name: torch.cat([part[name] for part in parts]) for name in parts[0]})
            sizes = self._select_pass_sizes(len(merged["labels"]), is_split_required)
            columns = [tensor.split(sizes) for tensor in merged.values()]
            batches += [dict(zip(merged, tensors, strict=True)) for tensors in zip(*columns, strict=True)]
        return batches

    def _select_pass_sizes(self, sequence_count: int, is_split_required: bool) -> list[int]:
        return split_into_passes(sequence_count, self.forward_sizes, is_split_required)

    def _warm_up(self, batch: Batch) -> None:
        """Compile and capture every forward size now, so that no later step can overrun a time budget."""
        self.needs_warmup, batch = False, self.runtime.move_to_device(batch)
        set_gradient_sync(self.parallel_model, enabled=False)
        with preserve_model_state(self.model, self.runtime):
            for size in self.forward_sizes:  # the largest first, so that the other CUDA graphs fit in its memory
                indices = torch.arange(size, device=self.runtime.device) % len(batch["labels"])
                self._run_warmup_pass({name: tensor[indices] for name, tensor in batch.items()})

    def _run_warmup_pass(self, batch: Batch) -> None:
        self.run_forward_backward(loss_weight=0 * self.loss_scaler.scale, **batch)


def _run_forward_backward(
    model: nn.Module, runtime: Runtime, loss_names: list[str], loss_weight: Tensor, **batch: Tensor
) -> Tensor:
    """Accumulate `loss_weight` times the summed loss's gradient. Return the masked-token count and each summed loss.

    The first call fills `loss_names`, because a CUDA graph replays tensors only.
    """
    token_count = (batch["labels"] >= 0).sum()
    with runtime.autocast():
        output = model(**batch)
    losses = output if isinstance(output, dict) else {"loss": output}
    if not loss_names:
        if "loss" not in losses or any(map(RESERVED_METRIC_NAME.fullmatch, losses)):
            raise UserError(
                f'the model returned {list(losses)}; it needs "loss", and no other name of a built-in metric'
            )
        loss_names += losses
    loss_sums = {name: losses[name] * token_count for name in loss_names}
    (loss_sums["loss"] * loss_weight).backward()
    return torch.stack([token_count, *(total.detach().float() for total in loss_sums.values())])
