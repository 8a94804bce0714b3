"""`ModernBertForMaskedLM` as an expert would train it, without editing `transformers`.

It removes these costs of the unmodified model under `torch.compile`:

- `sparse_prediction` indexes with a boolean mask: a graph break, a host synchronization in each pass, and a
  recompilation with dynamic shapes. Here the head gathers a fixed number of positions.
- While it is traced, the model builds a mask even if that is all true, which excludes SDPA's flash kernel. Here a
  layer without a window or documents gets no mask.
- Under autocast the residual stream is fp32. Here it is bf16, as in rampbert.
"""

from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask

from benchmarks.contenders import Contender
from rampbert.data.masking import Batch
from rampbert.model.encoder import gather_positions
from rampbert.model.hf_conversion import LOCAL
from rampbert.training.runtime import Runtime

SDPA_KERNELS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
type MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class TunedLoss:
    """Modifies `model` in place. Call it with the result of `prepare_batch`, on the device, for the mean loss."""

    def __init__(self, model: Any, contender: Contender, runtime: Runtime) -> None:
        if model.config.model_type != "modernbert":
            raise ValueError(f"{contender.name} needs model.arch=modern")
        self.model, self.attention, self.dtype = model, contender.base, runtime.dtype
        self.preferred_sdpa_kernels = [kernel for name, kernel in SDPA_KERNELS.items() if name in contender.options]
        self.create_block_mask: Callable[..., Any] = create_block_mask
        if runtime.dtype == torch.bfloat16:
            model.model.embeddings.drop = _CastToBfloat16(model.model.embeddings.drop)
        # Applied after the gather, inside the compiled head.
        self.final_norm, model.model.final_norm = model.model.final_norm, nn.Identity()
        model.add_module("final_norm", self.final_norm)
        for layer in model.model.layers:
            layer.attn.layer_idx = None  # flash attention reads it, so each layer would be compiled separately
        if "fp8" in contender.options:
            _convert_to_float8(model.model.layers, "wide" in contender.options, emulate=runtime.device.type == "cpu")
        if runtime.compiled:
            self._compile(contender.options)

    def prepare_batch(self, batch: Batch) -> Batch:
        """On the host, because the number of documents determines a shape."""
        if self.attention != "flash2" or "document_ids" not in batch:
            return batch
        return batch | {"document_offsets": compute_document_offsets(batch["document_ids"])}

    def __call__(self, batch: Batch) -> Tensor:
        arguments: dict[str, Any] = {}
        if (offsets := batch.get("document_offsets")) is not None:
            torch._dynamo.maybe_mark_dynamic(offsets, 0)
            arguments |= dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], offsets)
            arguments |= dict.fromkeys(["max_length_q", "max_length_k"], batch["input_ids"].size(1))
        layer_types = sorted(set(self.model.config.layer_types))
        arguments["attention_mask"] = {layer_type: self._create_mask(batch, layer_type) for layer_type in layer_types}
        kernels = [*self.preferred_sdpa_kernels, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        with sdpa_kernel(kernels, set_priority=True) if self.preferred_sdpa_kernels else nullcontext():
            return self.compute_loss(batch["input_ids"], batch["positions"], batch["labels"], **arguments)

    def compute_loss(self, input_ids: Tensor, positions: Tensor, labels: Tensor, **arguments: Any) -> Tensor:
        return self.compute_head_loss(self.model.model(input_ids, **arguments).last_hidden_state, positions, labels)

    def compute_head_loss(self, hidden_states: Tensor, positions: Tensor, labels: Tensor) -> Tensor:
        hidden_states = self.final_norm(gather_positions(hidden_states, positions).flatten(0, 1))
        return F.cross_entropy(self.model.decoder(self.model.head(hidden_states)).float(), labels.flatten())

    def _compile(self, options: frozenset[str]) -> None:
        if self.preferred_sdpa_kernels:  # the on-disk cache would return a graph that was traced with another kernel
            torch.compiler.config.cache_key_tag = self.preferred_sdpa_kernels[0].name
        mode = "max-autotune-no-cudagraphs" if "autotune" in options else None
        methods: list[tuple[Any, str]] = [(self, "compute_loss")]
        if "whole" not in options:
            modules = [self.model.model.embeddings, *self.model.model.layers]
            methods = [(self, "compute_head_loss"), *((module, "forward") for module in modules)]
        for owner, name in [*methods, (self, "create_block_mask")]:
            setattr(owner, name, torch.compile(getattr(owner, name), dynamic=False, mode=mode))

    def _create_mask(self, batch: Batch, layer_type: str) -> Any:
        """Return the mask in the attention implementation's format, or None if it needs none."""
        (batch_size, seq_len), device = batch["input_ids"].shape, batch["input_ids"].device
        document_ids = batch.get("document_ids")
        window_radius = self.model.config.sliding_window if layer_type == LOCAL else None
        if self.attention == "flash2" or (document_ids is None and window_radius is None):
            return None
        is_visible = _create_mask_function(document_ids, window_radius)
        if self.attention == "flex":
            mask_count = None if document_ids is None else batch_size
            return self.create_block_mask(is_visible, mask_count, None, seq_len, seq_len, device=device)
        rows, indices = torch.arange(batch_size, device=device).view(-1, 1, 1, 1), torch.arange(seq_len, device=device)
        mask = is_visible(rows, rows, indices.view(1, 1, -1, 1), indices.view(1, 1, 1, -1))
        return torch.where(mask, 0.0, -torch.inf).to(self.dtype)


def compute_document_offsets(document_ids: Tensor) -> Tensor:
    """Return flash attention's `cu_seqlens`: each document's start in the flattened batch, then the token count."""
    is_start = F.pad(document_ids.diff() != 0, (1, 0), value=True)
    return F.pad(is_start.flatten().nonzero()[:, 0], (0, 1), value=document_ids.numel()).int()


class _CastToBfloat16(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return self[0](x).bfloat16()


def _create_mask_function(document_ids: Tensor | None, window_radius: int | None) -> MaskFunction:
    def is_visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if document_ids is None:
            assert window_radius is not None
            return (query - key).abs() <= window_radius
        is_same_document = document_ids[row, query] == document_ids[row, key]
        return is_same_document if window_radius is None else is_same_document & ((query - key).abs() <= window_radius)

    return is_visible


def _convert_to_float8(layers: nn.Module, only_wide: bool, emulate: bool) -> None:
    """Tensorwise scaling is torchao's fastest recipe. At BERT-base's size, its own filter equals `only_wide`."""
    float8 = import_module("torchao.float8")
    float8.convert_to_float8_training(
        layers,
        config=float8.Float8LinearConfig(emulate=emulate),
        module_filter_fn=lambda linear, _: not only_wide or linear.out_features > linear.in_features,
    )
