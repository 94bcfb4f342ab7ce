"""The rules of `docs/architecture.md`, read from the source."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

import fxcast

ROOT = Path(fxcast.__file__).parent
FILES = {str(path.relative_to(ROOT)): ast.parse(path.read_bytes()) for path in ROOT.rglob("*.py")}
LAYERS = [
    "errors",
    "locks",
    "torch_internals",
    "cells",
    "formats",
    "kernels",
    "ops",
    "policy",
    "runtime",
    "analysis",
    "reporting",
    "capture",
    "passes",
    "pipeline",
    "compilers",
    "backend",
    "enabled",
    "diagnose",
    "deploy",
    "amp",
    "nn",
    "integrations",
    "_old_names",
    "__init__",
    "__main__",
]
PUBLIC = {"_asdict", "_field_defaults", "_fields", "_make", "_replace", "_getframe", "_plain"}
"""Of named tuples and `sys`, and one of `Policy`'s own."""


def layer_of(file):
    return LAYERS.index(Path(file).parts[0].removesuffix(".py"))


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def private_names(tree):
    for name in imported(tree):
        if name.startswith("torch") and re.search(r"\._[^_]", name):
            yield name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"_[^_].*[^_]|_[^_]", node.attr):
            if ast.unparse(node.value) != "self" and node.attr not in PUBLIC:
                yield ast.unparse(node)


def test_imports_run_one_way():
    upward = [
        (file, name)
        for file, tree in FILES.items()
        for name in imported(tree)
        if name.startswith("fxcast.") and layer_of(name.split(".")[1]) > layer_of(file)
    ]
    assert upward == []


def test_private_torch_is_used_only_where_it_is_expected():
    found = {file: list(private_names(tree)) for file, tree in FILES.items()}
    users = {Path(file).parts[0] for file, names in found.items() if names}
    assert users == {"capture", "torch_internals"}, found


@pytest.mark.parametrize("path", sorted((ROOT / "passes").glob("[a-z]*.py")), ids=lambda x: x.stem)
def test_a_file_among_the_passes_is_named_after_its_function(path):
    module = importlib.import_module(f"fxcast.passes.{path.stem}")
    assert path.stem in ("builder", "context") or callable(getattr(module, path.stem))
