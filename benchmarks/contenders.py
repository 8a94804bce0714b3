"""A contender's name is rampbert[-OPTION...], or for a `transformers` baseline ATTENTION[-OPTION...].

rampbert's options:
  triton, torch  set run.kernels
  fp8            sets run.precision

ATTENTION is eager, sdpa, flex (FlexAttention) or flash2 (the flash-attn package, unpadded). Its options:
  compiled       torch.compile of the unmodified model
  stock          the default malloc settings, instead of rampbert's
  classic        BertForMaskedLM, with BERT's feed-forward size
  tuned          ModernBERT with the optimizations of benchmarks/tuned_baseline.py, compiled layer by layer

With `tuned`:
  whole          compiled as one graph
  autotune       compiled with max-autotune
  graph          captured in a CUDA graph
  cudnn, flash   SDPA prefers this kernel
  fp8            torchao's float8 training, for the linear layers of each encoder layer
  wide           with fp8, only for those with more outputs than inputs
"""

from argparse import ArgumentTypeError
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Self

from rampbert.config import Config, load_config

ATTENTION_IMPLEMENTATIONS = {"eager": "eager", "sdpa": "sdpa", "flex": "flex_attention", "flash2": "flash_attention_2"}
RAMPBERT_OPTIONS = {"triton", "torch", "fp8"}
UNTUNED_OPTIONS = {"compiled", "stock", "classic"}
TUNED_OPTIONS = {"tuned", "stock", "whole", "autotune", "graph", "cudnn", "flash", "fp8", "wide"}


@dataclass(frozen=True)
class Contender:
    """One implementation of the training step."""

    name: str
    base: str  # "rampbert", or a key of ATTENTION_IMPLEMENTATIONS
    options: frozenset[str]

    @classmethod
    def parse(cls, name: str) -> Self:
        base, *options = name.split("-")
        if base != "rampbert" and base not in ATTENTION_IMPLEMENTATIONS:
            raise ValueError(f"{name} must start with one of rampbert, {', '.join(ATTENTION_IMPLEMENTATIONS)}")
        allowed = RAMPBERT_OPTIONS if base == "rampbert" else TUNED_OPTIONS if "tuned" in options else UNTUNED_OPTIONS
        if invalid := set(options) - allowed:
            raise ValueError(f"{name} cannot have the option {min(invalid)!r}; it takes {', '.join(sorted(allowed))}")
        return cls(name, base, frozenset(options))

    @property
    def is_baseline(self) -> bool:
        return self.base != "rampbert"

    def configure(self, config: Config) -> Config:
        """Return a copy of `config` with the keys that the options set."""
        overrides: dict[str, object] = {}
        if backends := self.options & {"triton", "torch"}:
            overrides["run.kernels"] = min(backends)
        if "fp8" in self.options and not self.is_baseline:
            overrides["run.precision"] = "fp8"
        if "classic" in self.options:
            overrides |= {"model.arch": "classic", "model.ffn_hidden_size": None}
        if self.is_baseline and not self.options & {"compiled", "tuned"}:
            overrides["run.compile"] = False
        return load_config(config, overrides)

    def find_skip_reason(self, has_gpu: bool) -> str | None:
        """Return why this machine cannot run the contender, or None if it can."""
        packages = ["flash_attn"] * (self.base == "flash2") + ["torchao"] * (self.is_baseline and "fp8" in self.options)
        if missing := [package for package in packages if find_spec(package) is None]:
            return f"{missing[0]} is not installed"
        # On a CPU, FlexAttention has no backward pass, and Triton's interpreter has no bf16.
        needs_gpu = self.base in ("flex", "flash2") or "graph" in self.options or self.options >= {"triton", "fp8"}
        return "needs a GPU" if needs_gpu and not has_gpu else None


def check_contender_name(name: str) -> str:
    """The `type` of a command-line argument."""
    try:
        return Contender.parse(name).name
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
