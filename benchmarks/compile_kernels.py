"""Compile the Triton kernels for NVIDIA GPUs without one, and report registers, spills and tensor-core use.

python -m benchmarks.compile_kernels [--arch 80 89 90] [--all] [--json]
"""

import argparse
import itertools
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest.mock import Mock, patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from rampbert.kernels.attention import attention, compute_rope_table
from rampbert.kernels.dispatch import OPERATIONS, register_triton_operators, set_backends
from rampbert.kernels.geglu import geglu
from rampbert.kernels.mlm_loss import mlm_loss
from rampbert.model.encoder import BERT, BERTConfig
from rampbert.model.fp8 import apply_fp8

type Launch = tuple[Any, tuple[Any, ...], dict[str, Any]]  # kernel, args, kwargs


def run_attention(dtype: torch.dtype, seq_len: int, head_dim: int, variant: str) -> None:
    """Run the forward and backward pass on `qkv` [1, seq_len, 3, 12, head_dim], with the options of `variant`."""
    qkv = torch.zeros(1, seq_len, 3, 12, head_dim, dtype=dtype, requires_grad=True)
    rope, ones = compute_rope_table(seq_len, head_dim, 1e4), torch.ones(1, seq_len, dtype=torch.int32)
    options: dict[str, dict[str, Any]] = {
        "modern": {"rope": rope},
        "masked": {"rope": rope, "key_mask": ones.bool(), "document_ids": ones, "window_radius": 64},
        "documents": {"rope": rope, "document_ids": ones},
        "classic": {"dropout": 0.1},
    }
    attention(qkv, **options[variant], backend="triton").sum().backward()


def run_geglu(dtype: torch.dtype, ffn_size: int) -> None:
    """Run the forward and backward pass on an input [2, 2 * ffn_size]."""
    geglu(torch.zeros(2, 2 * ffn_size, dtype=dtype, requires_grad=True), "triton").sum().backward()


def run_mlm_loss(dtype: torch.dtype, vocab_size: int) -> None:
    """Run the forward pass, which also computes the gradients, on logits [2, vocab_size]."""
    hidden, weight, bias = (torch.zeros(size, dtype=dtype) for size in [(2, 8), (vocab_size, 8), (vocab_size,)])
    mlm_loss(hidden, weight, bias, torch.zeros(2, dtype=torch.long), "triton")


def run_fp8_model(dtype: torch.dtype, seq_len: int) -> None:
    """Run the forward and backward pass of two BERT-base blocks and the head in FP8."""
    model = BERT(BERTConfig(n_layers=2, d_model=768, n_heads=12, ffn_hidden_size=2048, vocab_size=32_768))
    model.embeddings.register_forward_hook(lambda module, inputs, x: x.to(dtype))  # as on a GPU
    set_backends(model, dict.fromkeys(OPERATIONS, "triton"))
    ids = torch.zeros(1, seq_len, dtype=torch.long)
    with (
        apply_fp8(model, "triton") as fp8,
        torch.autocast("cpu", dtype),
        patch("torch._scaled_mm", lambda a, b, *_, out_dtype, **__: torch.empty(len(a), b.size(1), dtype=out_dtype)),
    ):
        fp8.is_active = True
        model(ids, positions=ids[:, :16], labels=ids[:, :16]).backward()


def capture_launches(arch: int, all_cases: bool) -> Iterator[tuple[str, Launch]]:
    """Yield a case label and each kernel launch of the dispatch functions, intercepted before it reaches the driver."""
    dtypes = [torch.bfloat16, torch.float16][: 1 + all_cases]
    shapes = [(128, 64), (512, 64), (100, 64), (64, 32), (512, 128)] if all_cases else [(128, 64), (512, 64)]
    vocab_sizes = [8192, 30_522, 32_768] if all_cases else [32_768]
    combinations = itertools.product(dtypes, shapes, ["modern", "masked", "classic"])
    cases: list[tuple[Any, ...]] = [(run_attention, dtype, *shape, variant) for dtype, shape, variant in combinations]
    cases += [(run_attention, dtype, 2048, 64, "documents") for dtype in dtypes]
    cases += [(run_mlm_loss, dtype, vocab_size) for dtype in dtypes for vocab_size in vocab_sizes]
    cases += [(run_geglu, dtype, 2048) for dtype in dtypes]
    cases = cases if all_cases or arch != 89 else []  # outside FP8, Ada runs Ampere's configurations
    cases += [(run_fp8_model, torch.bfloat16, seq_len) for seq_len in (128, 512) if arch >= 89]
    captured: list[Launch] = []
    register_triton_operators()
    for run_case, *arguments in cases:
        with (
            patch("rampbert.kernels.triton_attention.custom_op.is_hopper", return_value=arch >= 90),
            patch.object(JITFunction, "run", lambda kernel, *args, **kwargs: captured.append((kernel, args, kwargs))),
        ):
            run_case(*arguments)
        label = " ".join(map(str, arguments)).replace("torch.", "fp8 " if run_case is run_fp8_model else "")
        yield from ((label, launch) for launch in captured)
        captured.clear()


def compile_launch(launch: Launch, arch: int) -> Any:
    """Compile a captured launch for compute capability `arch`, specialized on its arguments as a real launch is."""
    kernel, args, kwargs = launch
    driver = Mock(get_current_device=lambda: arch, get_current_target=lambda: GPUTarget("cuda", arch, 32))
    triton.runtime.driver.set_active(driver)
    return kernel.run(*args, **kwargs | {"warmup": True})


def describe_binary(binary: Any) -> dict[str, Any]:
    """A compiled kernel's resource usage."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    usage = dict(re.findall(r"([A-Z]+):(\d+)", report))
    return {
        "kernel": binary.name,
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared_bytes": binary.metadata.shared,
        "tensor_cores": next((name for name in ("wgmma", "mma.sync") if name in binary.asm["ptx"]), None),
        "writes_fp8": "satfinite.e" in binary.asm["ptx"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", type=int, nargs="+", default=[80, 89, 90])
    parser.add_argument("--all", action="store_true", help="more sequence lengths, head sizes, vocabularies and dtypes")
    parser.add_argument("--json", action="store_true", help="one JSON object per line")
    args = parser.parse_args()
    for arch in args.arch:
        binaries: dict[str, tuple[str, Any]] = {}
        for case, launch in capture_launches(arch, args.all):
            binary = compile_launch(launch, arch)
            binaries.setdefault(binary.hash, (case, binary))
        for case, binary in binaries.values():
            result = {"case": case, "arch": arch} | describe_binary(binary)
            print(json.dumps(result) if args.json else "  ".join(f"{name}={value}" for name, value in result.items()))


if __name__ == "__main__":
    main()
