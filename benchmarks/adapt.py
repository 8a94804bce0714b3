"""Time the adaptation of a published model against `transformers.Trainer` with its MLM collator.

python -m benchmarks.adapt distilbert/distilbert-base-uncased TEXT [--contenders rampbert-compiled hf-sdpa]

A contender is `rampbert`, `hf-sdpa` or `hf-eager`, with an optional `-compiled`. Each is a complete run in its own
process, on the same packed sequences, with fused AdamW and rampbert's malloc settings. They take single steps in turn,
so that a change in the machine's load affects all of them.
"""

import argparse
import os
import statistics
import tempfile
import time
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import rampbert
from benchmarks.isolate import Worker
from benchmarks.report import Row, add_ratios, format_table
from rampbert.benchmarking.meters import get_peak_memory, read_synchronized_time
from rampbert.config import Config
from rampbert.data.datasets import BERTDataset
from rampbert.model.loading import read_model_config, resolve_model_directory
from rampbert.training.runtime import resolve_runtime
from rampbert.utils.device import resolve_device
from rampbert.utils.malloc import keep_freed_memory

CONTENDERS = [name + suffix for name in ("rampbert", "hf-sdpa", "hf-eager") for suffix in ("", "-compiled")]
WARMUP_STEPS = 2  # the first compiles, and the second is the first with the optimizer's state in memory


class StepTimer:
    """Reports each phase of a worker's run to the parent, and waits for its turn to start the next."""

    def __init__(self, connection: Connection, device: torch.device) -> None:
        self.connection, self.device = connection, device
        self.start_times = time.perf_counter(), time.process_time()

    def measure_phase(self) -> dict[str, float]:
        return {
            "seconds": read_synchronized_time(self.device) - self.start_times[0],
            "cpu_seconds": time.process_time() - self.start_times[1],
            "peak_mb": get_peak_memory(self.device) / 1e6,
        }

    def end_step(self, loss: float) -> None:
        self.connection.send(self.measure_phase() | {"loss": loss})
        self.connection.recv()
        self.start_times = time.perf_counter(), time.process_time()


def run_contender(connection: Connection, name: str, config: Config, output_directory: Path) -> dict[str, float]:
    """Train, with one message for each step. Return the measurements of saving the checkpoint and the model."""
    config.run.compile, config.run.dir = name.endswith("-compiled"), str(output_directory)
    timer = StepTimer(connection, resolve_device(config.run.device))
    if name.startswith("hf-"):
        train_with_hf_trainer(config, name.split("-")[1], timer)
    else:
        rampbert.train(config, callbacks=[lambda _, record: timer.end_step(record["loss"])])
    return timer.measure_phase()


def train_with_hf_trainer(config: Config, attention: str, timer: StepTimer) -> None:
    """As `run_mlm.py` does, but on sequences that are already tokenized and packed."""
    import transformers

    class TimerCallback(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                timer.end_step(logs["loss"])

    keep_freed_memory(True)
    name, train, runtime = str(config.model.init_from), config.train, resolve_runtime(config.run)
    spec = read_model_config(resolve_model_directory(name)).spec
    options: dict[str, Any] = dict.fromkeys(spec.hf_dropout_keys, config.model.dropout)
    options |= {"sparse_prediction": True} if spec.use_rope else {}  # only ModernBERT has it
    model = transformers.AutoModelForMaskedLM.from_pretrained(name, attn_implementation=attention, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    sequence_count = (train.max_steps or 0) * train.max_batch_size
    data_path = str(config.data.train_path)
    sequences = BERTDataset(data_path, rampbert.load_tokenizer(data_path), train.seq_len, sequence_count)
    arguments = transformers.TrainingArguments(
        config.run.dir, max_steps=train.max_steps or -1, per_device_train_batch_size=train.max_batch_size,
        learning_rate=train.max_lr, weight_decay=train.weight_decay, optim="adamw_torch_fused",
        bf16=runtime.precision == "bf16", fp16=runtime.precision == "fp16", use_cpu=runtime.device.type == "cpu",
        torch_compile=runtime.compiled, logging_steps=1, log_level="error", report_to=[], disable_tqdm=True,
    )  # fmt: skip
    trainer = transformers.Trainer(
        model,
        arguments,
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=train.mask_prob),
        train_dataset=[{"input_ids": sequences[index]} for index in range(len(sequences))],
        processing_class=tokenizer,
        callbacks=[TimerCallback()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()  # its last step saves a checkpoint
    trainer.save_model()


def measure_contenders(names: list[str], config: Config, directory: Path) -> list[Row]:
    """Run the contenders in turn, and return a row for each."""
    phases: dict[str, list[dict[str, float]]] = {}
    with ExitStack() as exit_stack:
        workers = {}
        for name in names:
            workers[name] = exit_stack.enter_context(Worker(run_contender, name, config, directory / name))
            phases[name] = [workers[name].receive()]
        for _ in range(config.train.max_steps or 0):
            for name, worker in workers.items():
                phases[name].append(worker.resume())
    return [_summarize_phases(name, phases[name], config) for name in names]


def _summarize_phases(name: str, phases: list[dict[str, float]], config: Config) -> Row:
    steps, step_tokens = phases[WARMUP_STEPS:-1], config.train.max_batch_size * config.train.seq_len
    return {
        "contender": name,
        "case": None,
        "is_baseline": name.startswith("hf-"),
        "tokens_per_s": step_tokens / statistics.median(step["seconds"] for step in steps),
        "tokens_per_cpu_s": step_tokens / statistics.median(step["cpu_seconds"] for step in steps),
        "mean_loss": statistics.mean(step["loss"] for step in phases[:-1]),
        "step_peak_mb": steps[-1]["peak_mb"],
        "run_peak_mb": phases[-1]["peak_mb"],
        "first_step_s": phases[0]["seconds"],
        "save_s": phases[-1]["seconds"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", nargs="+", help="as data.sources")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["rampbert-compiled", "hf-sdpa"])
    parser.add_argument("--steps", type=int, default=8, help=f"timed steps, after {WARMUP_STEPS} of warm-up")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--sequential", action="store_true", help="one run at a time, if memory is short")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, not {args.steps}")
    with tempfile.TemporaryDirectory() as scratch:
        rampbert.prepare(args.text, Path(scratch, "data"), tokenizer=args.model, split=[1, 0, 0])
        overrides = {
            "model": {"init_from": args.model, "dropout": args.dropout},
            "data": {"train_path": Path(scratch, "data")},
            "train": {"seq_len": args.seq_len, "max_steps": WARMUP_STEPS + args.steps, "mask_prob": 0.15}
            | {"micro_batch_size": args.batch_size, "max_batch_size": args.batch_size}
            | {"optimizer": "AdamW", "max_lr": 2e-5},
            "run": {"log_interval": 1},
        }
        config = rampbert.load_config(None, overrides)
        groups = [[name] for name in args.contenders] if args.sequential else [args.contenders]
        rows = [row for names in groups for row in measure_contenders(names, config, Path(scratch))]
    print(format_table([{name: row[name] for name in row if name != "case"} for row in add_ratios(rows)]))
    print(f"{torch.get_num_threads()} thread(s) on {os.cpu_count()} core(s); load average {os.getloadavg()[1]:.1f}")


if __name__ == "__main__":
    main()
