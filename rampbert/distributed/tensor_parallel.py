"""Tensor and sequence parallelism, as in Megatron-LM, from the styles of `torch.distributed.tensor.parallel`.

A rank computes some of each block's heads and feed-forward channels, and some of the vocabulary. The modules keep their
code and see plain tensors, so the Triton kernels run unchanged on a rank's heads and channels. Everything else is
replicated, and so is any module whose code differs from the standard one's.

With sequence parallelism, the residual stream is divided by position instead of replicated. The last block is left
out, because it selects the predicted positions from the whole sequence.
"""

from collections import Counter
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel, parallelize_module

from rampbert.distributed.pipeline_stages import find_overridden_method
from rampbert.distributed.shards import split_evenly
from rampbert.kernels.dispatch import Backend
from rampbert.kernels.dropout import Dropout
from rampbert.kernels.mlm_loss import mlm_loss
from rampbert.model.encoder import BERT, Attention, Block, Embeddings, FeedForward, Head
from rampbert.model.equivalence import has_hooks
from rampbert.utils.errors import UserError
from rampbert.utils.logging import log_info

# Each sublayer's class, and the name of its first linear layer. The second is `out`.
SUBLAYERS: dict[str, tuple[type[nn.Module], str]] = {"attention": (Attention, "qkv"), "ffn": (FeedForward, "up")}
POSITIONWISE_MODULE_NAMES = {"attention_norm", "ffn_norm", "drop"}
POSITIONWISE_CLASSES = nn.LayerNorm, nn.RMSNorm, nn.Identity, nn.Dropout, Dropout


class TensorParallelPlan:
    """Which modules of `model` can be sharded. Create it before a pipeline removes any, so that all ranks agree."""

    def __init__(self, model: BERT, sequence_parallel: bool) -> None:
        self.model, self.sequence_parallel = model, sequence_parallel
        # By id, because a reference would keep the unsharded weights in memory.
        self.use_counts = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
        self.sublayers = [[name for name in SUBLAYERS if self._is_standard(block, name)] for block in model.blocks]
        self.shards_vocabulary = (
            _has_forward_of(model, BERT)
            and _has_forward_of(model.embeddings, Embeddings)
            and _has_forward_of(model.head, Head)
            and model.head.loss_function is mlm_loss
            and self._is_plain(model.embeddings.tokens, nn.Embedding)
        )
        if sequence_parallel and (custom_part := self._find_part_that_may_mix_positions()):
            raise UserError(
                f"run.sequence_parallel needs the standard model, and {custom_part} differs; set it to false"
            )
        replicated = [name for name in SUBLAYERS if any(name not in names for names in self.sublayers)]
        if replicated := replicated + ["vocabulary"] * (not self.shards_vocabulary):
            log_info(f"tensor parallelism replicates what the model has customized: {', '.join(replicated)}")

    def apply(self, mesh: DeviceMesh, layers: range) -> None:
        """Shard the model, of which this rank holds `layers`. The weights must be loaded afterwards."""
        model, last_layer = self.model, len(self.model.blocks) - 1
        for layer in layers:
            block, is_split = model.blocks[layer], self.sequence_parallel and layer < last_layer
            for name in self.sublayers[layer]:
                _shard_sublayer(block.get_submodule(name), SUBLAYERS[name][1], mesh, Shard(1) if is_split else None)
            if is_split and model.config.dropout:
                _use_own_random_stream(block, mesh)
            elif "attention" in self.sublayers[layer] and model.config.attention_dropout:
                _use_own_random_stream(block.get_submodule("attention"), mesh)
            if self.sequence_parallel and layer == 0 < last_layer:
                _redistribute_input(block, mesh, Replicate(), Shard(1))
            elif self.sequence_parallel and layer == last_layer > 0:
                _redistribute_input(block, mesh, Shard(1), Replicate())
        if self.shards_vocabulary and hasattr(model.embeddings, "tokens"):
            _shard_vocabulary(model, mesh)

    def mark_packed_parameters(self, layers: range) -> None:
        """Call it last: FSDP replaces the parameter objects. See shards.py."""
        for layer in layers:
            for name in self.sublayers[layer]:
                sublayer: Any = self.model.blocks[layer].get_submodule(name)
                linear = sublayer.get_submodule(SUBLAYERS[name][1])
                for parameter in linear.parameters():
                    parameter.packed_part_count = linear.out_features // sublayer.out.in_features

    def _find_part_that_may_mix_positions(self) -> str | None:
        """Code that would receive a part of the sequence, and that is not known to treat each position alone."""
        if name := find_overridden_method(self.model):
            return f"`{name}`"
        for layer, block in enumerate(self.model.blocks):
            if not (
                _has_forward_of(block, Block)
                and _list_member_names(block) == set(SUBLAYERS) | POSITIONWISE_MODULE_NAMES
                and len(self.sublayers[layer]) == len(SUBLAYERS)
                and all(type(block.get_submodule(name)) in POSITIONWISE_CLASSES for name in POSITIONWISE_MODULE_NAMES)
                and not any(map(has_hooks, block.modules()))
            ):
                return f"blocks.{layer}"
        return None

    def _is_standard(self, block: nn.Module, name: str) -> bool:
        (standard_class, first_name), sublayer = SUBLAYERS[name], getattr(block, name, None)
        return (
            isinstance(sublayer, nn.Module)
            and _has_forward_of(sublayer, standard_class)
            and _list_member_names(sublayer) == {first_name, "out"}
            and all(self._is_plain(linear, nn.Linear) for linear in sublayer.children())
        )

    def _is_plain(self, module: nn.Module, standard_class: type[nn.Module]) -> bool:
        """A hook or a parametrization would see a shard, and a shared weight would be separated."""
        return (
            type(module) is standard_class
            and _has_forward_of(module, standard_class)
            and not has_hooks(module)
            and all(self.use_counts[id(parameter)] == 1 for parameter in module.parameters())
        )


def _has_forward_of(module: nn.Module, standard_class: type[nn.Module]) -> bool:
    return getattr(module.forward, "__func__", None) is standard_class.forward


def _list_member_names(module: nn.Module) -> set[str]:
    members = [*module.named_children(), *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    return {name for name, _ in members}


def _shard_sublayer(sublayer: Any, first_name: str, mesh: DeviceMesh, residual_placement: Shard | None) -> None:
    sublayer.get_submodule(first_name).register_forward_pre_hook(_cast_input)
    styles = {
        first_name: ColwiseParallel(input_layouts=residual_placement),
        "out": RowwiseParallel(output_layouts=residual_placement),
    }
    parallelize_module(sublayer, mesh, styles, src_data_rank=None)
    if isinstance(sublayer, Attention):
        sublayer.n_heads //= mesh.size()


def _cast_input(linear: nn.Module, args: tuple[Tensor]) -> Tensor:
    return _cast_for_matmul(args[0])


def _cast_for_matmul(x: Tensor) -> Tensor:
    """A norm's output is fp32 under autocast. Casting it before its collective, not after, halves the bytes."""
    return x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x


def _redistribute_input(block: nn.Module, mesh: DeviceMesh, current: Any, desired: Any) -> None:
    others = [None] * 4  # the arguments of Block.forward after `x`
    style = PrepareModuleInput(
        input_layouts=(current, *others), desired_input_layouts=(desired, *others), use_local_output=True
    )
    parallelize_module(block, mesh, style)


def _use_own_random_stream(module: nn.Module, mesh: DeviceMesh) -> None:
    """The ranks share one random stream, for replicated activations. Inside `module`, each needs its own."""
    rank, size = mesh.get_local_rank(), mesh.size()
    shared_seeds: list[int] = []  # one for each rank, and one to continue with

    def seed_generators(seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if mesh.device_type == "cuda":
            torch.cuda.manual_seed(seed)

    @torch.compiler.disable
    def seed_own_stream(*_: Any) -> None:
        shared_seeds[:] = torch.randint(1 << 62, (size + 1,)).tolist()
        seed_generators(shared_seeds[rank])

    module.register_forward_pre_hook(seed_own_stream)
    module.register_forward_hook(torch.compiler.disable(lambda *_: seed_generators(shared_seeds[size])))


def _shard_vocabulary(model: BERT, mesh: DeviceMesh) -> None:
    tokens = model.embeddings.tokens
    first_id = sum(split_evenly(tokens.num_embeddings, mesh.size())[: mesh.get_local_rank()])
    shard = distribute_tensor(tokens.weight, mesh, [Shard(0)], src_data_rank=None)
    tokens.weight = nn.Parameter(shard, tokens.weight.requires_grad)
    vars(tokens)["forward"] = partial(_embed_tokens, tokens, first_id)
    if isinstance(model.head, Head):
        vars(model.head)["loss_function"] = partial(_compute_mlm_loss, first_id)
        model.head.register_forward_pre_hook(_gather_embedding_if_needed)


def _embed_tokens(tokens: Any, first_id: int, input_ids: Tensor) -> Tensor:
    """Each rank looks up its own tokens. RowwiseParallel would give every rank the gradient of the whole table."""
    weight, local_ids = tokens.weight.to_local(), input_ids - first_id
    is_local = (local_ids >= 0) & (local_ids < len(weight))
    has_padding = tokens.padding_idx is not None and 0 <= tokens.padding_idx - first_id < len(weight)
    vectors = F.embedding(local_ids * is_local, weight, tokens.padding_idx - first_id if has_padding else None)
    return DTensor.from_local(vectors * is_local[..., None], tokens.weight.device_mesh, [Partial()]).full_tensor()


def _gather_embedding_if_needed(head: Head, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Logits and the sampled softmax need the whole vocabulary."""
    x, embedding, labels = args
    return x, embedding.full_tensor() if labels is None or (head.negatives and head.training) else embedding, labels


def _compute_mlm_loss(
    first_id: int, hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, backend: Backend
) -> Tensor:
    """`mlm_loss` from each rank's logits [N, V / ranks]. The ranks exchange two numbers for each position.

    torch's `loss_parallel` needs three collectives, and a context around the backward pass that does not compile.
    """
    if not isinstance(weight, DTensor):
        return mlm_loss(hidden, weight, bias, labels, backend)
    mesh = weight.device_mesh
    hidden, bias = (DTensor.from_local(tensor, mesh, [Replicate()]) for tensor in (_cast_for_matmul(hidden), bias))
    sharded_logits: Any = F.linear(hidden, weight, bias)
    logits = sharded_logits.redistribute(placements=[Shard(1)]).to_local().float()
    local_labels = labels - first_id
    is_local = (local_labels >= 0) & (local_labels < logits.size(1))
    label_logits = logits.gather(1, (local_labels * is_local)[:, None])[:, 0] * is_local
    local_terms = torch.stack([logits.logsumexp(1), label_logits])[None]
    logsumexps, label_logits = DTensor.from_local(local_terms, mesh, [Shard(0)]).full_tensor().unbind(1)
    return (logsumexps.logsumexp(0) - label_logits.sum(0)).where(labels >= 0, 0).sum()
