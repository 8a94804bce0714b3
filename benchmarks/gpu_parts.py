"""The parts of `benchmarks.gpu_check`. Each yields the rows of its table, and measures them in other processes."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import kernel_checks
from benchmarks.concurrent_compile import measure_contenders
from benchmarks.isolate import run_in_subprocess
from benchmarks.report import Row, capture_error
from benchmarks.startup import PROJECT_ROOT, time_train_script
from benchmarks.synthetic_data import create_task, export_random_model
from rampbert.config import Config, load_config

CONFIG_PATH = PROJECT_ROOT / "configs/bert-base.yaml"
# A recipe that every contender implements.
COMPARISON_OVERRIDES = {
    "train.optimizer": "AdamW",
    "train.head_start": False,
    "train.mask_prob": 0.15,
    "train.anneal_batch_size": False,
    "train.max_lr": 1e-3,
    "train.max_steps": 5,
}
GPU_OVERRIDES = {"run.device": "cuda"}
SMALL_OVERRIDES = {
    "model.n_layers": 2,
    "model.d_model": 16,
    "model.n_heads": 1,
    "model.ffn_hidden_size": 16,
    "data.vocab_size": 64,
    "train.train_workers": 0,
    "run.device": "cpu",
    "run.precision": "fp16",
    "run.compile": False,
    "run.log_interval": 1,
    "run.max_val_seqs": 8,
}
SMALL_LENGTH_DIVISOR = 16
TOKENS_PER_MICRO_BATCH = 32_768
PROCESS_TIMEOUT_SECONDS = 190

# The most important first, since they are timed in this order. The contenders that compile as one graph hold all their
# activations at once, so more than three of them may not fit in 80 GB.
CONTENDERS = [
    *("rampbert-triton-fp8", "rampbert-triton"),
    *("sdpa-tuned-fp8", "sdpa-tuned-fp8-graph", "sdpa-tuned-fp8-wide"),
    *("sdpa-tuned-whole", "sdpa-tuned-cudnn", "sdpa-tuned-flash", "flex-tuned", "flash2-tuned", "eager-tuned"),
    *("eager-compiled", "sdpa-compiled"),
]
CONTENDERS_AT_512 = [name for name in CONTENDERS if not name.startswith("eager")]  # its scores would take 14 GB more
LONG_INPUT_CONTENDERS = ["rampbert-triton", "rampbert-torch", "flex-tuned", "flash2-tuned"]


@dataclass(frozen=True)
class Settings:
    """What the command line gives to every part."""

    directory: Path  # for temporary files
    overrides: dict[str, Any]  # they take precedence over a part's own
    is_small: bool
    contenders: list[str] | None  # None: each part's own
    compile_timeout_seconds: float
    deadline: float  # a `time.monotonic()` value

    @property
    def remaining_seconds(self) -> float:
        return self.deadline - time.monotonic()

    def create_config(
        self, seq_len: int = 128, micro_batch_count: int = 16, overrides: dict[str, Any] | None = None
    ) -> Config:
        """Return bert-base.yaml with the comparison's recipe, and `micro_batch_count` micro-batches in a step."""
        micro_batch_size = TOKENS_PER_MICRO_BATCH // seq_len
        if self.is_small:
            seq_len, micro_batch_size, micro_batch_count = seq_len // SMALL_LENGTH_DIVISOR, 1, 2
        shape = {
            "train.seq_len": seq_len,
            "train.micro_batch_size": micro_batch_size,
            "train.max_batch_size": micro_batch_size * micro_batch_count,
            "train.train_workers": micro_batch_count // 2,  # prefetches a whole step, since timing one drains the GPU
        }
        return load_config(CONFIG_PATH, COMPARISON_OVERRIDES | shape | (overrides or {}) | self.overrides)

    def run_isolated(self, function: Callable[..., Any], *arguments: Any) -> Any:
        timeout_seconds = min(PROCESS_TIMEOUT_SECONDS, self.remaining_seconds)
        return run_in_subprocess(function, *arguments, timeout_seconds=timeout_seconds)

    def compare_contenders(self, configs: dict[str, Config], default_contenders: list[str]) -> Iterator[Row]:
        # A slow compilation must leave time to measure the other contenders.
        compile_deadline = time.monotonic() + min(self.compile_timeout_seconds, 2 / 3 * self.remaining_seconds)
        return measure_contenders(configs, self.contenders or default_contenders, compile_deadline, self.deadline)


def measure_training(seq_len: int, mask_prob: float, contenders: list[str], settings: Settings) -> Iterator[Row]:
    config = settings.create_config(seq_len, overrides={"train.mask_prob": mask_prob})
    return settings.compare_contenders({f"{config.train.seq_len}, {config.train.mask_prob:.0%}": config}, contenders)


def measure_long_inputs(settings: Settings) -> Iterator[Row]:
    overrides = {"model.local_window": 128 // (SMALL_LENGTH_DIVISOR if settings.is_small else 1)}
    overrides |= {"train.document_attention": True, "train.max_steps": 4 if settings.is_small else 8}
    configs = [settings.create_config(seq_len, 4, overrides) for seq_len in (512, 2048, 8192)]
    return settings.compare_contenders({str(config.train.seq_len): config for config in configs}, LONG_INPUT_CONTENDERS)


def measure_shipped_config(settings: Settings) -> Iterator[Row]:
    """Run the first 200 steps of bert-base.yaml twice. The first run fills the caches of the second."""
    overrides = settings.overrides | ({"train.seq_len": 8, "train.max_tokens": 10**5} if settings.is_small else {})
    arguments = CONFIG_PATH, overrides, settings.directory / "startup-cache", 3 if settings.is_small else 11
    for caches in ("cold", "warm"):
        deadline = min(time.monotonic() + PROCESS_TIMEOUT_SECONDS, settings.deadline)
        yield {"caches": caches} | capture_error(partial(time_train_script, *arguments, deadline))


def measure_finetuning(settings: Settings) -> Iterator[Row]:
    if find_spec("accelerate") is None:
        yield {"skipped": "accelerate is not installed"}
        return
    from benchmarks import finetune

    config, model = settings.create_config(), settings.directory / "model"
    export_random_model(config, model)
    task = create_task(config.data.vocab_size, 16 if settings.is_small else 6400)
    measurements: list[tuple[str, str, Callable[..., Row], tuple[Any, ...]]] = [
        ("finetune", "rampbert", finetune.time_rampbert, (task, settings.directory)),
        ("finetune", "Trainer", finetune.time_hf_trainer, (task, settings.directory)),
        ("eval", "rampbert", finetune.time_rampbert_eval, (config,)),
        ("eval", "Trainer", finetune.time_hf_trainer_eval, (config,)),
    ]
    for case, contender, function, arguments in measurements:
        row = {"case": case, "contender": contender, "is_baseline": contender != "rampbert"}
        yield row | capture_error(partial(settings.run_isolated, function, str(model), *arguments))


def run_kernel_check(check: Callable[[Config], list[Row]], settings: Settings) -> Iterator[Row]:
    overrides = {"model.n_layers": 1} if settings.is_small else {}  # Triton's interpreter is slow
    yield from settings.run_isolated(check, load_config(settings.create_config(), overrides))


type Part = Callable[[Settings], Iterator[Row]]
PARTS: dict[str, Part] = {
    "headline": partial(measure_training, 128, 0.15, CONTENDERS),
    "mask_30": partial(measure_training, 128, 0.3, CONTENDERS),
    "length_512": partial(measure_training, 512, 0.15, CONTENDERS_AT_512),
    "shipped_config": measure_shipped_config,
    "long_inputs": measure_long_inputs,
    "finetune": measure_finetuning,
    "kernels_are_right": partial(run_kernel_check, kernel_checks.check_kernel_accuracy),
    "kernel_times": partial(run_kernel_check, kernel_checks.time_kernels),
    "same_loss": partial(run_kernel_check, kernel_checks.compare_backend_losses),
}
