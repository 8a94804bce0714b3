"""The command line. `rampbert` imports lazily, so --help and config errors do not wait for torch."""

import argparse
import importlib
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, NoReturn

import rampbert
from rampbert.config import Config, DataConfig, load_config, parse_overrides
from rampbert.config.fields import ConfigSection
from rampbert.config.schema import PREPROCESSING_KEYS
from rampbert.finetuning.config import FinetuneConfig
from rampbert.utils.display import Report
from rampbert.utils.errors import Diverged, StudyFailed, UserError, escape_control_characters
from rampbert.utils.logging import is_rank_zero, log_info

type Result = dict[str, Any] | None


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    return run_with_exit_status(lambda: _run_command(argv))


def run_with_exit_status(function: Callable[[], object]) -> int:
    """Call `function`. Print an expected error as one line, and return the documented exit status."""
    try:
        function()
    except (UserError, OSError, Diverged, StudyFailed) as error:
        print(f"error: {escape_control_characters(str(error))}", file=sys.stderr)
        return 3 if isinstance(error, Diverged) else 1 if isinstance(error, StudyFailed) else 2
    except KeyboardInterrupt:
        return 130
    return 0


def parse_train_config(argv: Sequence[str]) -> Config:
    """The config of the arguments `CONFIG [--section.key=value ...]`."""
    return _load_config(_parse_arguments(["train", *argv], train_program="python train.py"))


def _run_command(argv: Sequence[str] | None) -> None:
    args = _parse_arguments(argv)
    _print_result(args.command(args), args)


def _print_result(result: Result, args: argparse.Namespace) -> None:
    if result is not None and is_rank_zero():
        try:
            print(json.dumps(result, indent=2) if args.json else Report(result), flush=True)
        except BrokenPipeError:  # the reader, such as `head`, has exited; the flush at exit must not fail again
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parse_arguments(argv: Sequence[str] | None, train_program: str = "rampbert train") -> argparse.Namespace:
    args, overrides = _create_parser(train_program).parse_known_args(argv)
    if overrides and "config" not in args:
        raise UserError(f"unknown arguments: {' '.join(overrides)}")
    for name, value in vars(args).items():
        if "" in (value if isinstance(value, list) else [value]):
            raise UserError(f"{name.replace('_', '-')} is empty (an unset shell variable?)")
    args.overrides = overrides
    return args


def _run_train(args: argparse.Namespace) -> Result:
    start_time, config = time.monotonic(), _load_config(args)  # importing torch counts toward train.max_minutes
    rampbert.Trainer(config, start_time=start_time).train().raise_for_outcome()
    return None


def _run_plan(args: argparse.Namespace) -> Result:
    config = _load_config(args)
    if args.plot:
        from rampbert.metrics.plotting import plot_metrics

        x_axis = "time" if config.train.max_minutes else "tokens"
        plot_metrics({"plan": rampbert.plan(config, 2000)["schedule"]}, x_axis, args.plot)
    return rampbert.plan(config, shown_steps=10_000 if args.json else 12)


def _run_bench(args: argparse.Namespace) -> Result:
    config = _load_config(args)
    return rampbert.bench(config, args.steps, args.warmup, args.search, args.peak_tflops)


def _run_prepare(args: argparse.Namespace) -> Result:
    return rampbert.prepare(out=args.out, **_get_given_options(args, DataConfig))


def _run_inspect(args: argparse.Namespace) -> Result:
    return rampbert.inspect(args.path, args.tokenizer)


def _run_eval(args: argparse.Namespace) -> Result:
    names = ("part", "seq_len", "max_seqs", "device", "precision", "text_column", "quantize")
    options = {name: getattr(args, name) for name in names}
    return rampbert.evaluate(args.model, args.data, model=_import_model_class(args.model_class), **options)


def _run_fill(args: argparse.Namespace) -> Result:
    model_class = _import_model_class(args.model_class)
    masks = enumerate(rampbert.fill(args.model, args.text, args.top_k, model=model_class), start=1)
    return {"guesses": [{"mask": number} | candidate for number, candidates in masks for candidate in candidates]}


def _run_export(args: argparse.Namespace) -> Result:
    rampbert.export(args.run, args.out, quantize=args.quantize, model=_import_model_class(args.model_class))
    log_info(f"the model is in {args.out}")
    return None


def _run_finetune(args: argparse.Namespace) -> Result:
    options = _get_given_options(args, FinetuneConfig)
    return rampbert.finetune(args.model, args.task, args.data, model=_import_model_class(args.model_class), **options)


def _run_plot(args: argparse.Namespace) -> Result:
    rampbert.plot(args.runs, args.x, args.out)
    return None


def _run_study(args: argparse.Namespace) -> Result:
    report = rampbert.study(args.config, args.out, args.jobs, parse_overrides(args.overrides))
    if report["failed"]:
        _print_result(report, args)
        raise StudyFailed(f"{report['failed']:,} run(s) failed: results.csv has the causes, and a rerun retries them")
    return report


def _run_compare(args: argparse.Namespace) -> Result:
    return rampbert.compare(args.runs)


def _import_model_class(reference: str | None) -> Callable[..., Any] | None:
    """Import the `MODULE:NAME` of --model-class, from the working directory or else from an installed package."""
    if reference is None:
        return None
    module_name, _, name = reference.partition(":")
    if not all(map(str.isidentifier, [*module_name.split("."), name])) or module_name.endswith(".py"):
        raise UserError(f"--model-class must be MODULE:NAME, such as model:BERT for model.py, not {reference}")
    if os.getcwd() not in sys.path:  # a console script, unlike `python train.py`, does not search there
        sys.path.insert(0, os.getcwd())
    try:
        model_class = getattr(importlib.import_module(module_name), name, None)
    except ModuleNotFoundError as error:
        raise UserError(f"--model-class {reference}: {error} in {os.getcwd()} or the installed packages") from None
    if not callable(model_class):
        raise UserError(f"--model-class {reference}: {module_name} has no class or function {name}")
    if isinstance(model_class, type) and not issubclass(model_class, rampbert.BERT):
        raise UserError(f"--model-class {reference}: {name} is not a subclass of rampbert.BERT")
    return model_class


def _add_section_flags(add: Callable[..., Any], section: type[ConfigSection], names: Sequence[str] = ()) -> None:
    """A flag for each key of a section, which also reads and checks its value."""
    for field in fields(section):
        if field.name in names or not names:
            doc = f"{field.metadata['doc']} [{getattr(section(), field.name)}]".replace("%", "%%")
            switch = {"action": argparse.BooleanOptionalAction} if field.type in (bool, bool | None) else {}
            add(f"--{field.name.replace('_', '-')}", default=argparse.SUPPRESS, help=doc, **switch)


def _get_given_options(args: argparse.Namespace, section: type[ConfigSection]) -> dict[str, Any]:
    return {field.name: getattr(args, field.name) for field in fields(section) if field.name in args}


def _load_config(args: argparse.Namespace) -> Config:
    return load_config(args.config, parse_overrides(args.overrides))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see `{self.prog} --help`)")


def _create_parser(train_program: str) -> argparse.ArgumentParser:
    parser = _Parser(prog="rampbert", description="Pretrain BERT-style encoders with batch-size annealing.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(
        run: Callable[[argparse.Namespace], Result], summary: str, has_result: bool = True
    ) -> Callable[..., Any]:
        sub = commands.add_parser(
            run.__name__.removeprefix("_run_"), help=summary, description=summary, allow_abbrev=False
        )
        sub.set_defaults(command=run)
        if has_result:
            sub.add_argument("--json", action="store_true", help="print the result as JSON")
        return sub.add_argument

    config_help = "a YAML file or a built-in name (base), followed by any overrides such as --train.max_lr=1e-3"
    model_help = "a run directory, a checkpoint, a model directory or a Hub name"
    add_command(_run_train, "train a model", has_result=False)("config", help=config_help)
    add = add_command(_run_plan, "show the schedule, model size, cost and memory, without training")
    add("config", help=config_help)
    add("--plot", metavar="FILE", help="also draw the schedule")

    add = add_command(_run_bench, "time the training step, at the config's largest batch, on synthetic data")
    add("config", help=config_help)
    add("--steps", type=int, default=10, help="measured steps [10]")
    add("--warmup", type=int, default=2, help="steps before them [2]")
    add("--search", action="store_true", help="find the fastest micro-batch that fits")
    add("--peak-tflops", type=float, help="the device's peak [that of a large matmul]")

    add = add_command(_run_prepare, "turn text into a tokenizer and shards")
    add("sources", nargs="+", metavar="SOURCE", help="files, directories or globs")
    add("--out", required=True, metavar="DIR")
    _add_section_flags(add, DataConfig, ["tokenizer", "max_unknown_fraction", *PREPROCESSING_KEYS])

    add = add_command(_run_inspect, "show what is in a shard or a prepared directory")
    add("path", help="a file, a directory or a glob")
    add("--tokenizer", help="to decode the samples of another tool's shards")

    add = add_command(_run_eval, "score a model at the fixed 15%% mask")
    add("model", help=model_help)
    add(
        "--data",
        action="append",
        metavar="PATH",
        help="text, a prepared directory or shards [the run's own held-out data]",
    )
    add("--text-column", help="of text records [the run's, or text]")
    add(
        "--part",
        default="val",
        type=str.lower,
        choices=["train", "val", "test"],
        help="of the run's data or a prepared directory [val]",
    )
    add("--seq-len", type=int, help="tokens in a sequence [the run's, or 128]")
    add("--max-seqs", type=int, help="sequences to sample; 0 for all [the run's, or 1024]")
    add("--device", default="auto")
    add("--precision", help="auto, fp32, bf16 or fp16 [the run's, or auto]")
    add("--quantize", default="auto", type=str.lower, help="int8, int4 or none [the run's or the export's]")

    add = add_command(_run_fill, "predict each [MASK]")
    add("model", help=model_help)
    add("text")
    add("--top-k", type=int, default=5)

    add = add_command(_run_export, "write a run's model as a transformers directory", has_result=False)
    add("run", help=model_help)
    add("--out", required=True, metavar="DIR")
    add("--quantize", type=str.lower, help="int8 or int4: the weights' dtype, with int8 activations (torchao)")

    add = add_command(_run_finetune, "fine-tune on GLUE or on your own labelled data")
    add("model", help=model_help)
    add("--task", help="cola, sst2, mrpc, stsb, qqp, mnli, qnli, rte, wnli or all; leave out for your own data")
    add("--data", metavar="PATH", help="GLUE's directory or a task's [the Hub's copy]; or your own labelled file")
    _add_section_flags(add, FinetuneConfig)

    add = add_command(_run_plot, "compare the loss, batch size and learning rate of runs", has_result=False)
    add("runs", nargs="+", metavar="RUN")
    add("--out", required=True, metavar="FILE", help=".png, .pdf or .svg")
    add("--x", default="tokens", type=str.lower, choices=["steps", "tokens", "time"])

    add = add_command(_run_study, "train variants × learning rates × seeds, and write tables and plots")
    add("config", metavar="STUDY", help="a study file, followed by any overrides such as --data.sources=my.txt")
    add("--out", required=True, metavar="DIR", help="for the runs and the results; a rerun with it continues the study")
    add("--jobs", type=int, default=1, help="concurrent runs; each gets its fraction of the cores [1]")

    add = add_command(_run_compare, "tabulate runs by the config keys in which they differ")
    add("runs", nargs="+", metavar="RUN")
    for name in ("eval", "fill", "export", "finetune"):
        commands.choices[name].add_argument(
            "--model-class", metavar="MODULE:NAME", help="the class of a custom architecture, such as model:BERT"
        )
    commands.choices["train"].prog = train_program
    return parser
