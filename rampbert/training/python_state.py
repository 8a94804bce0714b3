"""Snapshots of the Python values that a model's forward pass can read or write, which a CUDA graph would freeze.

A snapshot covers the modules' attributes and hooks, and the globals and closures of their code, outside libraries. It
identifies a device tensor by its address, because a graph reads the contents anew at each replay.
"""

import dis
import random
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import count, islice
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rampbert.model.fp8 import Fp8Model

type Snapshot = dict[str, Any]  # from a path, such as "model.blocks.0.drop.p", to a comparable value

SCALAR_TYPES = str, int, float, complex, np.generic, count
SEQUENCE_TYPES = list, tuple, set, deque
MAX_ITEM_COUNT = 1024  # of each container; a longer one is compared by its length and these first items
INSTALL_DIRECTORY_NAMES = {"site-packages", "dist-packages"}


def take_snapshot(model: nn.Module, include_rngs: bool = False) -> Snapshot:
    """With `include_rngs`, also the state of the host's global random number generators."""
    roots: dict[str, Any] = {"model": model}
    roots |= {name: value for name, value in vars(nn.modules.module).items() if name.startswith("_global_")}  # hooks
    if include_rngs:
        roots |= {"random": hash(random.getstate()), "numpy.random": np.random.get_state()}
        roots["torch's CPU generator"] = torch.default_generator
    snapshot: Snapshot = {}
    visited: dict[int, tuple[str, Any]] = {}
    queue = deque(roots.items())
    while queue:
        path, value = queue.popleft()
        if value is None or isinstance(value, SCALAR_TYPES):
            snapshot[path] = repr(value)  # NaN does not equal itself
        elif id(value) in visited:
            snapshot[path] = visited[id(value)][0]
        else:
            visited[id(value)] = path, value  # the reference keeps a temporary value's id unique
            snapshot[path] = _summarize(value)
            queue += ((f"{path}.{name}", child) for name, child in _iterate_children(value))
    return snapshot


def find_changed_path(before: Snapshot, after: Snapshot) -> str | None:
    """The first path at which two snapshots differ, or None."""
    if before == after:
        return None
    changed_paths = (path for path in before | after if before.get(path) != after.get(path))
    return next(changed_paths, "").replace("._modules", "")


def _summarize(value: Any) -> Any:
    if isinstance(value, (dict, *SEQUENCE_TYPES)):
        return len(value)
    if isinstance(value, Tensor) and value.layout == torch.strided:
        host_values = value.detach().flatten()[:MAX_ITEM_COUNT].tolist() if value.is_cpu else None
        return value.data_ptr(), value.shape, value.requires_grad, repr(host_values)
    if isinstance(value, np.ndarray):
        return value.flat[:MAX_ITEM_COUNT].tobytes()
    if isinstance(value, random.Random):
        return hash(value.getstate())
    if isinstance(value, np.random.Generator):
        return str(value.bit_generator.state)
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    return type(value) if isinstance(value, MethodType) else id(value)


def _iterate_children(value: Any) -> Iterator[tuple[object, Any]]:
    if isinstance(value, nn.Parameter):
        yield "grad", value.grad is not None and value.grad.data_ptr()
        yield from (("hooks", value._backward_hooks), ("accumulation hooks", value._post_accumulate_grad_hooks))
    elif isinstance(value, Fp8Model):  # the step activates it, the same way for each pass
        return
    elif isinstance(value, dict):
        items = islice(value.items(), MAX_ITEM_COUNT)  # a key may be a tensor, which is slow to format
        yield from ((key if isinstance(key, str | int) else id(key), item) for key, item in items)
    elif isinstance(value, SEQUENCE_TYPES):
        yield from islice(enumerate(value), MAX_ITEM_COUNT)
    elif isinstance(value, MethodType):
        yield from (("self", value.__self__), ("function", value.__func__))
    elif isinstance(value, partial):
        yield from (("function", value.func), ("args", value.args), ("keywords", value.keywords))
    elif isinstance(value, FunctionType):
        yield from _iterate_variables(value)
    elif isinstance(value, type):
        for cls in value.__mro__:
            if not _is_library(cls.__module__):
                attributes = vars(cls).items()
                yield from ((f"{cls.__name__}.{name}", item) for name, item in attributes if name[:2] != "__")
    elif isinstance(value, staticmethod | classmethod | property):
        yield "function", value.fget if isinstance(value, property) else value.__func__
    elif isinstance(value, nn.Module | Namespace | SimpleNamespace) or not _is_library(type(value).__module__):
        attributes = getattr(value, "__dict__", {}).items()
        yield from ((name, item) for name, item in attributes if not isinstance(item, (dict, set)) or item)
        yield from ((name, getattr(value, name, None)) for name in _list_slots(type(value)))
        yield from (("class", type(value)), ("call", type(value).__call__ if callable(value) else None))


def _iterate_variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    yield "wrapped", getattr(function, "__wrapped__", None)  # a library's decorator may wrap the user's function
    if _is_library(function.__globals__.get("__name__", "")):
        return
    yield "defaults", function.__defaults__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            yield name, cell.cell_contents
    for name in _list_global_names(function.__code__):
        yield name, (value := function.__globals__.get(name))
        if isinstance(value, ModuleType) and not _is_library(value.__name__):
            yield from ((f"{name}.{key}", vars(value).get(key)) for key in function.__code__.co_names)


def _list_slots(cls: type) -> list[str]:
    return [name for base in cls.__mro__ for name in vars(base).get("__slots__", ())]


@cache
def _list_global_names(code: CodeType) -> list[str]:
    names = {instruction.argval for instruction in dis.get_instructions(code) if instruction.opname.endswith("_GLOBAL")}
    nested_code = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return sorted(names.union(*map(_list_global_names, nested_code)))


@cache
def _is_library(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    if package in ("__main__", "rampbert"):
        return False
    path = Path(getattr(sys.modules.get(package), "__file__", None) or "")
    return package in sys.stdlib_module_names or package == "torch" or bool(INSTALL_DIRECTORY_NAMES & set(path.parts))
