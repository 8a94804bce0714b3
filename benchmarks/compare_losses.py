"""Check that a refactor changes no result: train each case at a git revision and in the working tree, and compare bits.

python -m benchmarks.compare_losses REVISION [--cases adamw muon ...]

Both sides run on this machine, through `train.py`, because rounding differs between processors and torch versions.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
COMMON = """--model.d_model=32 --model.ffn_hidden_size=48 --model.layer_pattern=GL
    --train.seq_len=16 --train.max_steps=24
    --train.micro_batch_size=4 --train.max_batch_size=16 --train.optimizer=AdamW --run.device=cpu --run.precision=fp32
    --run.compile=false --run.log_interval=1 --run.val_interval=8"""
# The number of ranks, and the overrides.
CASES = {
    "adamw": (1, ""),
    "muon": (1, "--train.optimizer=Muon --train.negatives=20 --train.final_mask_prob=0.15"),
    "classic": (1, "--model.arch=classic --run.precision=fp16 --train.masking=span --train.document_attention=true"),
    "dropout": (1, "--model.dropout=0.1 --run.compile=true"),
    "ddp": (2, "--model.dropout=0.1"),
    "fsdp": (2, "--run.parallel=fsdp --train.optimizer=Muon"),
}
TIMING_FIELDS = ("tokens_per_s", "elapsed_s")


def train_case(checkout: Path, case: str, run_directory: Path) -> tuple[list[dict[str, Any]], bytes]:
    """Return the metrics without their timings, and the bytes of the final weights."""
    world_size, overrides = CASES[case]
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={world_size}",
    ]
    command = [sys.executable, *(torchrun if world_size > 1 else []), "train.py", "configs/base.yaml"]
    paths = [f"--data.train_path={ROOT / 'tests/fixtures/format1/prepared'}", f"--run.dir={run_directory}"]
    environment = os.environ | {"PYTHONPATH": str(checkout), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*command, *COMMON.split(), *overrides.split(), *paths], cwd=checkout, env=environment, check=True)
    records = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
    metrics = [{name: value for name, value in record.items() if name not in TIMING_FIELDS} for record in records]
    return metrics, (run_directory / "final/model.safetensors").read_bytes()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("revision")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    differing_cases = []
    with tempfile.TemporaryDirectory() as directory:
        archive = subprocess.check_output(["git", "archive", args.revision], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
        for case in args.cases:
            expected = train_case(Path(directory), case, Path(directory, "expected", case))
            if train_case(ROOT, case, Path(directory, "actual", case)) != expected:
                differing_cases.append(case)
            print(f"{case}: {'DIFFERENT' if case in differing_cases else 'bitwise identical'}", flush=True)
    return 1 if differing_cases else 0


if __name__ == "__main__":
    sys.exit(main())
