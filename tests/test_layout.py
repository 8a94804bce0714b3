"""The package layout that docs/architecture.md describes."""

import ast
from collections import Counter

from helpers import ROOT

# A module may import from its own layer, and from later ones.
LAYERS = """__main__ cli __init__ commands evaluate eval_data studies finetuning benchmarking training checkpoint
    metrics optim distributed model kernels data config utils"""
MODULES = sorted((ROOT / "rampbert").rglob("*.py"))


def test_imports_point_one_way():
    layers = LAYERS.split()
    for path in MODULES:
        own_layer = path.relative_to(ROOT).with_suffix("").parts[1]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            names = [node.module] if isinstance(node, ast.ImportFrom) else []
            names += [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for package, layer, *_ in (f"{name}.__init__".split(".") for name in names):
                assert package not in ("benchmarks", "data", "model", "utils"), path
                assert package != "rampbert" or layers.index(layer) >= layers.index(own_layer), (path, layer)


def test_no_package_has_more_than_15_modules():
    assert max(Counter(path.parent for path in MODULES).values()) <= 15
