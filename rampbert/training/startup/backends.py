"""Select the kernel backends for a run's shapes."""

from typing import Any

from rampbert.config import Config
from rampbert.data.masking import get_max_predictions_per_seq
from rampbert.kernels.dispatch import Backend
from rampbert.kernels.selection import KernelShapes, select_kernels
from rampbert.model.encoder import BERTConfig
from rampbert.training.runtime import Runtime


def select_backends(
    config: Config, runtime: Runtime, model: BERTConfig, forward_size: int, record: dict[str, Any] | None = None
) -> dict[str, Backend]:
    """Each fused operation's backend: the same on every rank, and as in run.json (`record`) on one GPU model."""

    def select() -> dict[str, Backend]:
        if record and runtime.gpu_name and record["gpu"] == runtime.gpu_name and config.run.kernels == "auto":
            return record["kernels"]
        shapes = get_kernel_shapes(config, model, forward_size)
        return select_kernels(config.run.kernels, shapes, runtime.device, runtime.dtype, runtime.compiled)

    backends = runtime.distributed.run_on_rank_zero(select)
    is_loss_sharded = config.run.tensor_parallel_size > 1 and not config.train.negatives  # see tensor_parallel.py
    return backends | {"mlm_loss": "torch"} if is_loss_sharded else backends


def get_kernel_shapes(config: Config, model: BERTConfig, forward_size: int) -> KernelShapes:
    return KernelShapes(
        batch_size=forward_size,
        seq_len=config.train.seq_len,
        head_count=model.n_heads // config.run.tensor_parallel_size,
        head_dim=model.d_model // model.n_heads,
        window_radii=tuple(map(model.get_window_radius, range(model.n_layers))),
        use_rope=model.spec.use_rope,
        attention_dropout=model.attention_dropout,
        predictions_per_seq=get_max_predictions_per_seq(config.train),
        vocab_size=model.vocab_size,
        gated_ffn_size=model.ffn_size // config.run.tensor_parallel_size if model.spec.gated_ffn else 0,
        use_document_mask=config.train.document_attention,
    )
