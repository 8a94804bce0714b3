"""Run the checks and benchmarks that need a GPU, offline. Each part takes less than ten minutes on an H100.

python -m benchmarks.gpu_check [--parts NAME ...] [--contenders NAME ...] [--out FILE] [--section.key=value ...]

  headline           bert-base.yaml's model at length 128 and a 15% mask, against the baselines
  mask_30            the same at a 30% mask
  length_512         the same at length 512
  shipped_config     `python train.py configs/bert-base.yaml`, with cold and warm caches
  long_inputs        lengths 512, 2,048 and 8,192, with local windows and document masks
  finetune           `rampbert finetune` and `rampbert eval`, against transformers.Trainer
  kernels_are_right  each Triton kernel's error
  kernel_times       each Triton kernel's time, against compiled PyTorch
  same_loss          a training run with each backend

Each measurement has its own process, so a crash or a hang does not affect the others. The report is written after each.
"""

import argparse
import os
import platform
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks import contenders
from benchmarks.gpu_parts import CONFIG_PATH, GPU_OVERRIDES, PARTS, SMALL_OVERRIDES, Part, Settings
from benchmarks.report import Row, add_ratios, describe_error, format_table
from benchmarks.synthetic_data import write_corpus
from rampbert.config import load_config, parse_overrides
from rampbert.model.cooccurrence_init import SAMPLE_TOKEN_COUNT
from rampbert.utils.errors import UserError
from rampbert.utils.filesystem import write_json
from rampbert.utils.logging import log_info

SMALL_CORPUS_TOKENS = 1 << 13


def run_checks(settings: Settings, parts: dict[str, Part], out: Path) -> dict[str, Any]:
    """Run `parts`, write the report to `out` after each row, and return it."""
    report: dict[str, Any] = {
        "versions": {name: version(name) for name in ("torch", "triton", "transformers")},
        "device": platform.machine() if settings.is_small else torch.cuda.get_device_name(),
        "parts": {},
    }
    for name, part in parts.items():
        start_time, rows = time.monotonic(), []
        for row in _run_part(part, settings):
            rows.append(row)
            report["parts"][name] = {
                "ok": all(row.get("ok", True) for row in rows),
                "seconds": round(time.monotonic() - start_time, 1),
                "rows": add_ratios(rows),
            }
            report["ok"] = all(result["ok"] for result in report["parts"].values())
            write_json(out, report)
        _print_part(name, report["parts"][name])
    return report


def _run_part(part: Part, settings: Settings) -> Iterator[Row]:
    try:
        if settings.remaining_seconds <= 0:
            raise TimeoutError("--minutes expired before this part started")
        yield from part(settings)
    except Exception as error:
        yield describe_error(error)


def _print_part(name: str, result: dict[str, Any]) -> None:
    status = "ok" if result["ok"] else "FAILED"
    print(f"\n{name}: {status}, {result['seconds']:.0f} s\n{format_table(result['rows'])}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=contenders.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--contenders", nargs="+", type=contenders.check_contender_name, metavar="NAME")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--minutes", type=float, default=30, help="the timeout of all parts together")
    parser.add_argument("--compile-seconds", type=float, default=180, help="the timeout of a part's compilation")
    parser.add_argument("--small", action="store_true", help="test this script on a CPU; ignore the timings")
    args, override_arguments = parser.parse_known_args()
    deadline = time.monotonic() + 60 * args.minutes
    try:
        # With no limit on epochs, the budget and the values derived from it are those of a large corpus.
        overrides: dict[str, Any] = {"train.epochs": None} | (SMALL_OVERRIDES if args.small else GPU_OVERRIDES)
        overrides |= parse_overrides(override_arguments)
        vocab_size = load_config(CONFIG_PATH, overrides).data.vocab_size
    except UserError as error:
        parser.error(str(error))
    if args.small:
        os.environ["TRITON_INTERPRET"] = "1"
    elif not torch.cuda.is_available():
        parser.error("no CUDA GPU is available; --small runs on a CPU")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        os.environ["RAMPBERT_CACHE"] = str(directory / "cache")  # kernels timed on a shared GPU must not be reused
        overrides |= write_corpus(directory, vocab_size, SMALL_CORPUS_TOKENS if args.small else SAMPLE_TOKEN_COUNT)
        settings = Settings(directory, overrides, args.small, args.contenders, args.compile_seconds, deadline)
        report = run_checks(settings, {name: PARTS[name] for name in args.parts}, args.out)
    log_info(f"wrote the report to {args.out}")
    return 0 if report["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
