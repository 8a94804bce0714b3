"""Time `rampbert finetune` and `rampbert eval` against `transformers.Trainer`.

The command fine-tunes on the first examples of a GLUE task:

python -m benchmarks.finetune MODEL --task stsb --data GLUE_DIRECTORY [--examples 640]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from transformers import (
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
)

import rampbert
from benchmarks.baseline import create_dense_labels
from benchmarks.isolate import run_in_subprocess
from rampbert.config import Config, RunConfig
from rampbert.data.dataloader import EvalDataset
from rampbert.data.tokenizer import load_tokenizer
from rampbert.finetuning.finetune import finetune
from rampbert.finetuning.tasks import Task, load_glue_task
from rampbert.training.runtime import Runtime, resolve_runtime
from rampbert.utils.malloc import keep_freed_memory


def time_rampbert(model: str, task: Task, directory: Path) -> dict[str, float]:
    """Return the seconds to load `model`, fine-tune it for one epoch and evaluate it."""
    for split, examples in [("train", task.train), ("dev", task.dev["dev"])]:
        lines = [json.dumps({"text": texts[0], "pair": texts[-1], "label": label}) for texts, label in examples]
        (directory / f"{split}.jsonl").write_text("\n".join(lines))
    pair = "pair" if len(task.train[0][0]) > 1 else None
    _, start_time = _start_timer()
    finetune(model, data=directory / "train.jsonl", val=directory / "dev.jsonl", pair_column=pair, seeds=1, epochs=1)
    return {"seconds": time.perf_counter() - start_time}


def time_hf_trainer(model: str, task: Task, directory: Path) -> dict[str, float]:
    """Time the same work in Trainer, with bf16, fused AdamW, length-grouped batches and rampbert's malloc settings."""
    keep_freed_memory(True)
    runtime, start_time = _start_timer()
    label_count = len(task.classes) or 1  # 1: regression
    tokenizer = AutoTokenizer.from_pretrained(model)
    classifier = AutoModelForSequenceClassification.from_pretrained(model, num_labels=label_count)

    def encode(examples: Any) -> list[dict[str, Any]]:
        return [
            {
                **tokenizer(*texts, truncation=True, max_length=128),
                "label": task.classes.index(label) if task.classes else float(label),
            }
            for texts, label in examples
        ]

    arguments = _create_trainer_arguments(
        directory, runtime, num_train_epochs=1, per_device_train_batch_size=32, per_device_eval_batch_size=32,
        learning_rate=3e-5, optim="adamw_torch_fused", train_sampling_strategy="group_by_length",
    )  # fmt: skip
    trainer = Trainer(classifier, arguments, train_dataset=encode(task.train), processing_class=tokenizer)
    trainer.train()
    trainer.predict(encode(task.dev["dev"]))
    return {"seconds": time.perf_counter() - start_time}


def time_rampbert_eval(model: str, config: Config) -> dict[str, float]:
    """Return the seconds to load `model` and score `run.max_val_seqs` sequences of `data.train_path`, and the loss."""
    _, start_time = _start_timer()
    options: dict[str, Any] = {"seq_len": config.train.seq_len, "max_seqs": config.run.max_val_seqs}
    loss = rampbert.evaluate(model, config.data.train_path, part="train", **options)["train_loss"]
    return {"seconds": time.perf_counter() - start_time, "loss": loss}


def time_hf_trainer_eval(model: str, config: Config) -> dict[str, float]:
    """Time the same sequences and masks in Trainer, with sparse prediction, and in batches of the training size."""
    keep_freed_memory(True)
    runtime, start_time = _start_timer()
    masked_lm = AutoModelForMaskedLM.from_pretrained(model, sparse_prediction=True)
    paths, batch_size = config.data.train_path or [], config.train.micro_batch_size
    dataset = EvalDataset(paths, load_tokenizer(model), config.train, "train", config.run.max_val_seqs)
    examples = [
        {"input_ids": input_ids, "labels": labels}
        for batch in dataset.iterate_batches(batch_size)
        for input_ids, labels in zip(batch["input_ids"], create_dense_labels(batch), strict=True)
    ]
    with tempfile.TemporaryDirectory() as directory:
        arguments = _create_trainer_arguments(
            Path(directory), runtime, per_device_eval_batch_size=batch_size, prediction_loss_only=True
        )
        loss = Trainer(masked_lm, arguments).evaluate(examples)["eval_loss"]
    return {"seconds": time.perf_counter() - start_time, "loss": loss}


def _start_timer() -> tuple[Runtime, float]:
    """Initialize the device first, so that no contender's time includes that."""
    return resolve_runtime(RunConfig(compile=False)), time.perf_counter()


def _create_trainer_arguments(output_directory: Path, runtime: Runtime, **options: Any) -> Any:
    return TrainingArguments(
        str(output_directory), bf16=runtime.precision == "bf16", use_cpu=runtime.device.type == "cpu",
        save_strategy="no", report_to=[], disable_tqdm=True, **options,
    )  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--task", default="stsb")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--examples", type=int, default=640)
    args = parser.parse_args()
    task = load_glue_task(args.task, args.data)
    task.train, task.dev = task.train[: args.examples], {"dev": next(iter(task.dev.values()))[: args.examples // 4]}
    with tempfile.TemporaryDirectory() as directory:
        for name, benchmark in [("rampbert finetune", time_rampbert), ("transformers.Trainer", time_hf_trainer)]:
            print(f"{name:22}{run_in_subprocess(benchmark, args.model, task, Path(directory))['seconds']:.1f} s")


if __name__ == "__main__":
    main()
