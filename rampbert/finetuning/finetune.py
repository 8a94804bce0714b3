"""`rampbert finetune`: train on each task with several seeds, and evaluate on the dev set after the last epoch."""

import statistics
import time
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor
from tqdm.auto import tqdm

from rampbert.config import RunConfig, TrainConfig
from rampbert.data.tokenizer import SpecialIds, copy_for_user_text, load_tokenizer
from rampbert.finetuning.classifier import Classifier
from rampbert.finetuning.config import FinetuneConfig
from rampbert.finetuning.metrics import METRICS
from rampbert.finetuning.tasks import GLUE, Example, MissingTaskFilesError, Task, load_custom_task, load_glue_task
from rampbert.model.encoder import BERT, get_weight_decay_groups
from rampbert.model.equivalence import find_difference_from_transformers
from rampbert.model.loading import ModelClass, load_model, read_model_config, resolve_model_directory
from rampbert.model.quantization import FakeQuantizer, apply_fake_quantization, is_quantized_at
from rampbert.optim.lr_scheduler import OneCycleScheduler
from rampbert.training.runtime import Runtime, resolve_runtime
from rampbert.utils.device import configure_torch
from rampbert.utils.display import Report
from rampbert.utils.errors import Diverged, UserError
from rampbert.utils.filesystem import PathLike, check_directory_empty
from rampbert.utils.logging import log_info

BATCHES_PER_BUCKET = 50  # the examples of one bucket are sorted by length
ENCODE_BATCH_SIZE = 10_000


def finetune(
    source: PathLike,
    task: str | None = None,
    data: PathLike | None = None,
    *,
    model: ModelClass | None = None,
    **options: Any,
) -> Report:
    """Fine-tune the model at `source`, and report its dev set metrics.

    `task` is a GLUE task or "all"; without one, `data` is a labelled table. `options` are the fields of FinetuneConfig.
    `model` builds a custom architecture from a BERTConfig.
    """
    config = FinetuneConfig(**options)
    runtime = resolve_runtime(RunConfig(device=config.device, precision=config.precision, compile=False))
    tasks, skipped = _load_tasks(task, Path(data).expanduser() if data else None, config)
    if config.out:
        if len(tasks) > 1:
            raise UserError("--out saves one task's model, so it cannot be combined with --task all")
        check_directory_empty(Path(config.out).expanduser())
    directory = resolve_model_directory(source)
    model_config, tokenizer = read_model_config(directory), load_tokenizer(directory)
    if config.out and model:
        special_ids = SpecialIds.from_tokenizer(tokenizer)
        if difference := find_difference_from_transformers(load_model(directory, model), special_ids):
            raise UserError(f"--out saves a transformers classifier, which this model class cannot be: {difference}")
    config.max_len = int(min(config.max_len, model_config.max_input_length))
    # BERT-base's usual learning rate, scaled by hidden size: small models learn almost nothing at 3e-5.
    lr = config.lr or min(1e-3, 3e-5 * (768 / model_config.d_model) ** 2)
    results = [
        record for task in tasks for record in _run_task(task, directory, model or BERT, tokenizer, config, lr, runtime)
    ]
    task_scores = {record["task"]: record["mean"] for record in reversed(results)}  # each task's first metric
    sizes = [
        {"task": task.name, "train_examples": len(task.train), "dev_examples": sum(map(len, task.dev.values()))}
        | task.skipped
        | {"classes": list(task.classes)}
        for task in tasks
    ]
    return Report(score=statistics.mean(task_scores.values()), lr=lr, results=results, data=sizes, skipped=skipped)


def _run_task(
    task: Task,
    directory: Path,
    model_class: ModelClass,
    tokenizer: Tokenizer,
    config: FinetuneConfig,
    lr: float,
    runtime: Runtime,
) -> Iterator[dict[str, Any]]:
    """Train one model per seed, and yield a result record for each dev split and metric."""
    input_tokenizer = copy_for_user_text(tokenizer)
    input_tokenizer.enable_truncation(config.max_len)
    train_set = TaskDataset(task.train, task, input_tokenizer)
    dev_sets = {split: TaskDataset(examples, task, input_tokenizer) for split, examples in task.dev.items()}
    scores: dict[tuple[str, str], list[float]] = {(split, metric): [] for split in dev_sets for metric in task.metrics}
    start_time = time.perf_counter()
    for seed in range(config.seeds):
        label = f"{task.name}, seed {seed}"
        with configure_torch(runtime.device):
            torch.manual_seed(seed)
            encoder = load_model(directory, model_class, dropout=config.dropout)
            model = Classifier(encoder, len(task.classes) or 1, directory).to(runtime.device)
            weight_dtype = config.quantization
            with apply_fake_quantization(encoder, weight_dtype) if weight_dtype else nullcontext() as quantizer:
                _train_model(model, train_set, config, lr, runtime, label, quantizer)
                for split, dev_set in dev_sets.items():
                    predictions = _predict_labels(model, dev_set, config.batch_size, runtime)
                    for metric in task.metrics:
                        scores[split, metric].append(METRICS[metric](predictions, dev_set.labels.numpy()))
        log_info(f"{label}: " + ", ".join(f"{metric} {values[-1]:.4f}" for (_, metric), values in scores.items()))
        if config.out and seed == 0:  # not the best seed: selecting on the dev set would bias its score upward
            model.export(tokenizer, task.classes, Path(config.out).expanduser())
    for (split, metric), values in scores.items():
        mean, std = statistics.mean(values), statistics.stdev(values) if len(values) > 1 else None
        summary = {"mean": mean, "std": std, "seeds": values, "seconds": time.perf_counter() - start_time}
        yield {"task": task.name, "set": split, "metric": metric} | summary


def _load_tasks(name: str | None, data: Path | None, config: FinetuneConfig) -> tuple[list[Task], list[dict[str, str]]]:
    """Return the requested tasks, and a record for each GLUE task that "all" skips."""
    if data and not data.exists():
        raise UserError(f"{data}: no such file or directory")
    if data and data.is_file() and (name or "custom").lower() == "custom":
        columns = list(filter(None, [config.text_column, config.pair_column, config.label_column]))
        val_path = Path(config.val).expanduser() if config.val else None
        return [load_custom_task(data, val_path, columns, config.regression)], []
    if not name or (data and data.is_file()):
        raise UserError("pass a GLUE --task (optionally with a directory as --data), or only a labelled file as --data")
    for option in ("val", "text_column", "pair_column", "label_column", "regression"):
        if getattr(config, option) != getattr(FinetuneConfig(), option):
            raise UserError(f"--{option.replace('_', '-')} is for custom data; a GLUE task has fixed files and columns")
    if name.lower() != "all":
        return [load_glue_task(name, data)], []
    if data and (data / "train.tsv").exists():
        raise UserError(f"{data} is the directory of one task; name that task with --task")
    tasks, skipped = [], []
    for task_name in GLUE:
        try:
            tasks.append(load_glue_task(task_name, data))
        except MissingTaskFilesError:
            skipped.append({"skipped": task_name, "reason": f"its files are not in {data}"})
    if not tasks:
        raise UserError(f"{data} contains no GLUE task")
    return tasks, skipped


class TaskDataset:
    """The tokenized examples of one split, and their labels [N]."""

    def __init__(self, examples: list[Example], task: Task, tokenizer: Tokenizer) -> None:
        self.ids: list[np.ndarray] = []  # for each example, [2, length]: token ids and token type ids
        for chunk in batched(examples, ENCODE_BATCH_SIZE):
            encodings = tokenizer.encode_batch_fast([texts if len(texts) > 1 else texts[0] for texts, _ in chunk])
            self.ids += [np.array([encoding.ids, encoding.type_ids], np.int32) for encoding in encodings]
        label_ids = {name: index for index, name in enumerate(task.classes)}
        self.labels = torch.tensor([label_ids[label] if label_ids else float(label) for _, label in examples])
        self.pad_id = SpecialIds.from_tokenizer(tokenizer).pad

    def batch_by_length(self, indices: Tensor, batch_size: int) -> tuple[Tensor, ...]:
        """Split `indices` into batches of similar lengths, which need almost no padding."""
        lengths = torch.tensor([self.ids[index].shape[1] for index in indices.tolist()])
        return indices[lengths.argsort(stable=True)].split(batch_size)

    def sample_batches(self, batch_size: int) -> Iterator[Tensor]:
        """The index batches of one epoch, bucketed by length and shuffled."""
        buckets = torch.randperm(len(self.ids)).split(batch_size * BATCHES_PER_BUCKET)
        batches = [batch for bucket in buckets for batch in self.batch_by_length(bucket, batch_size)]
        return (batches[index] for index in torch.randperm(len(batches)))

    def collate(self, indices: Tensor) -> dict[str, Tensor]:
        """The model inputs [B, T] of the examples at `indices` [B], padded to the longest one."""
        examples = [self.ids[index] for index in indices.tolist()]
        padded = np.zeros((3, len(examples), max(ids.shape[1] for ids in examples)), np.int64)
        padded[0] = self.pad_id
        for index, ids in enumerate(examples):
            padded[:2, index, : ids.shape[1]], padded[2, index, : ids.shape[1]] = ids, 1
        return dict(zip(["input_ids", "token_type_ids", "attention_mask"], torch.from_numpy(padded), strict=True))


def _train_model(
    model: Classifier,
    dataset: TaskDataset,
    config: FinetuneConfig,
    lr: float,
    runtime: Runtime,
    label: str,
    quantizer: FakeQuantizer | None,
) -> None:
    """On return `quantizer` is enabled, even if no step trained with it."""
    step_count = config.epochs * -(-len(dataset.ids) // config.batch_size)
    optimizer = torch.optim.AdamW(get_weight_decay_groups(model, 0.01), fused=True)
    schedule_config = TrainConfig(max_lr=lr, pct_start=0.1, anneal_strategy="linear")
    scheduler = OneCycleScheduler(optimizer, schedule_config, step_count)
    scaler = torch.GradScaler(runtime.device.type, 2.0**10, enabled=runtime.precision == "fp16")
    batches = (indices for _ in range(config.epochs) for indices in dataset.sample_batches(config.batch_size))
    model.train()
    for step, indices in enumerate(tqdm(batches, label, step_count, leave=False, disable=None), start=1):
        if quantizer:
            quantizer.is_enabled = is_quantized_at(step / step_count, config.quantization_frac)
        batch = runtime.move_to_device(dataset.collate(indices) | {"labels": dataset.labels[indices]})
        labels = batch.pop("labels")
        with runtime.autocast():
            logits = model(**batch)
        scaler.scale(model.compute_loss(logits, labels)).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scheduler.step()
    if quantizer:
        quantizer.is_enabled = True


@torch.no_grad()
def _predict_labels(model: Classifier, dataset: TaskDataset, batch_size: int, runtime: Runtime) -> np.ndarray:
    model.eval()
    logits = torch.empty(len(dataset.ids), model.classifier.out_features)
    with runtime.autocast():
        for indices in dataset.batch_by_length(torch.arange(len(dataset.ids)), batch_size):
            logits[indices] = model(**runtime.move_to_device(dataset.collate(indices))).cpu()
    if not logits.isfinite().all():
        raise Diverged("fine-tuning diverged; lower --lr")
    return (logits[:, 0] if dataset.labels.is_floating_point() else logits.argmax(1)).numpy()
