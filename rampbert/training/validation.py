"""Score a model on held-out sequences."""

from collections.abc import Iterable
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import nn

from rampbert.config import Config
from rampbert.data.corpus import Corpus
from rampbert.data.dataloader import EvalDataset
from rampbert.data.datasets import EmptyDatasetError
from rampbert.data.masking import Batch
from rampbert.distributed.parallelize import reshard_parameters
from rampbert.training.runtime import Runtime

type EvalDatasets = dict[str, tuple[float, EvalDataset]]  # by the dataset's name, with its mixture weight


def open_eval_datasets(corpus: Corpus, config: Config, split: str) -> EvalDatasets:
    """The datasets of the corpus that have this split."""
    datasets: EvalDatasets = {}
    is_optional = split == "test" and not config.data.test_path  # 0.1% of a small corpus may be less than a sequence
    for name, dataset in corpus.mix.items():
        if paths := getattr(dataset, f"{split}_path"):
            with suppress(*[EmptyDatasetError] * is_optional):
                datasets[name] = (
                    dataset.weight,
                    EvalDataset(paths, corpus.tokenizer, config.train, split, config.run.max_val_seqs),
                )
    return datasets


def count_eval_sequences(datasets: EvalDatasets) -> int:
    return sum(dataset.sequence_count for _, dataset in datasets.values())


def compute_eval_metrics(
    model: nn.Module, datasets: EvalDatasets, batch_size: int, runtime: Runtime, split: str
) -> dict[str, float]:
    """`SPLIT_loss` and `SPLIT_accuracy`, averaged with the mixture weights; and `.../NAME` for each named dataset."""
    metrics: dict[str, float] = {}
    distributed, total_weight = runtime.distributed, sum(weight for weight, _ in datasets.values())
    for dataset_name, (weight, dataset) in datasets.items():
        batches = dataset.iterate_batches(batch_size, distributed.data_parallel_rank, distributed.data_parallel_size)
        for name, value in _compute_loss_and_accuracy(model, batches, runtime).items():
            metrics[f"{split}_{name}"] = metrics.get(f"{split}_{name}", 0.0) + value * weight / total_weight
            if dataset_name:
                metrics[f"{split}_{name}/{dataset_name}"] = value
    return metrics


@torch.no_grad()
def _compute_loss_and_accuracy(model: nn.Module, batches: Iterable[Batch], runtime: Runtime) -> dict[str, float]:
    was_training = model.training
    model.eval()
    sums = torch.zeros(3, dtype=torch.float64, device=runtime.device)  # loss, correct predictions, masked tokens
    with torch.compiler.set_stance("force_eager"):  # the sample is too small to repay compiling
        for batch in map(runtime.move_to_device, batches):
            labels = batch.pop("labels").flatten()
            with runtime.autocast():
                logits = model(**batch)
            if runtime.distributed.reports_loss:
                logits = logits.flatten(0, 1).float()
                loss = F.cross_entropy(logits, labels, reduction="sum")
                sums += torch.stack([loss, (logits.argmax(-1) == labels).sum(), (labels >= 0).sum()])
    model.train(was_training)
    reshard_parameters(model)
    runtime.distributed.all_reduce(sums)
    loss, accuracy = (sums[:2] / sums[2]).tolist()
    return {"loss": loss, "accuracy": accuracy}
