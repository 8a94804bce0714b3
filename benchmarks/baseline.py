"""The baseline: the `transformers` model equivalent to a config, and an optimized plain PyTorch training loop."""

import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
import transformers

from benchmarks.contenders import Contender
from benchmarks.tuned_baseline import TunedLoss
from rampbert.config import Config
from rampbert.data.corpus import Corpus
from rampbert.data.dataloader import get_dataloader
from rampbert.data.masking import IGNORE_INDEX, Batch
from rampbert.data.tokenizer import SpecialIds
from rampbert.model.encoder import BERTConfig, get_weight_decay_groups
from rampbert.model.hf_conversion import convert_config_to_hf
from rampbert.training.cuda_graph import CudaGraphRunner
from rampbert.training.runtime import Runtime
from rampbert.training.schedule import StepHyperparameters
from rampbert.utils.malloc import keep_freed_memory

DEFAULT_CONTENDER = Contender.parse("eager-compiled")


def create_hf_model(model_config: BERTConfig, corpus: Corpus, runtime: Runtime, attention: str, seed: int) -> Any:
    """Return a randomly initialized masked LM that uses `attention` as its `attn_implementation`."""
    torch.manual_seed(seed)
    hf_config_values = convert_config_to_hf(model_config, SpecialIds.from_tokenizer(corpus.tokenizer))
    config = transformers.AutoConfig.for_model(**hf_config_values, sparse_prediction=True)
    return transformers.AutoModelForMaskedLM.from_config(config, attn_implementation=attention).to(runtime.device)


def create_dense_labels(batch: Batch) -> torch.Tensor:
    """Return labels as `transformers` takes them: one per token, with IGNORE_INDEX at unmasked positions."""
    return torch.full_like(batch["input_ids"], IGNORE_INDEX).scatter(1, batch["positions"], batch["labels"])


class UntunedLoss:
    """The unmodified model's own loss, with the interface of TunedLoss."""

    def __init__(self, model: Any, contender: Contender, runtime: Runtime) -> None:
        self.forward = torch.compile(model) if runtime.compiled else model

    def prepare_batch(self, batch: Batch) -> Batch:
        if "document_ids" in batch:
            raise ValueError("train.document_attention needs a baseline with the option `tuned`")
        return batch

    def __call__(self, batch: Batch) -> torch.Tensor:
        return self.forward(input_ids=batch["input_ids"], labels=create_dense_labels(batch)).loss


def run_baseline_steps(
    model: Any,
    config: Config,
    corpus: Corpus,
    runtime: Runtime,
    steps: Iterator[StepHyperparameters],
    contender: Contender = DEFAULT_CONTENDER,
) -> Iterator[dict[str, float]]:
    """Train on rampbert's schedule and batches, so that only the step differs. Yield each loss and throughput."""
    train = config.train
    if "stock" not in contender.options:
        keep_freed_memory(True)
    compute_loss = (TunedLoss if "tuned" in contender.options else UntunedLoss)(model.train(), contender, runtime)
    optimizer = torch.optim.AdamW(
        get_weight_decay_groups(model, train.weight_decay), betas=(train.b1, train.b2), eps=train.eps, fused=True
    )
    scaler = torch.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")

    def run_forward_backward(loss_weight: torch.Tensor, **batch: torch.Tensor) -> torch.Tensor:
        with runtime.autocast():
            loss = compute_loss(batch)
        scaler.scale(loss * loss_weight).backward()
        return loss.detach()

    use_cuda_graph = "graph" in contender.options
    run_pass: Callable[..., torch.Tensor] = run_forward_backward
    if use_cuda_graph and runtime.use_cuda_graph:
        run_pass = CudaGraphRunner(run_forward_backward, model)
    batches = iter(get_dataloader(corpus.mix, corpus.tokenizer, train, pin_memory=runtime.device.type == "cuda"))
    for step in steps:
        start_time, micro_batch_count = time.perf_counter(), step.batch_size // train.micro_batch_size
        loss_sum = torch.zeros((), device=runtime.device)
        loss_weight = torch.full_like(loss_sum, 1 / micro_batch_count)
        for batch in map(compute_loss.prepare_batch, islice(batches, micro_batch_count)):
            loss_sum += run_pass(loss_weight=loss_weight, **runtime.move_to_device(batch))
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), train.max_grad_norm or torch.inf, foreach=True)
        for group in optimizer.param_groups:
            group["lr"] = step.lr
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=not use_cuda_graph)  # a replay accumulates into static tensors
        mean_loss = loss_sum.item() / micro_batch_count  # synchronizes, so it must precede reading the clock
        yield {"loss": mean_loss, "tokens_per_s": step.batch_size * train.seq_len / (time.perf_counter() - start_time)}
