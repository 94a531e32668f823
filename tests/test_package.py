import ast
import doctest
import importlib
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import jax_headgate

ROOT = Path(jax_headgate.__file__).parent
ORDER = """
    _version _pytrees _heads _layout _precision _programs _stages _calls
    _transform _engine _scores _analysis _prompts _models _report _cli
""".split()  # noqa: SIM905


def test_importing_loads_no_heavy_library_and_changes_no_jax_setting():
    code = """
import sys, einops, jax, numpy
before, settings = set(sys.modules), dict(jax.config.values)
import jax_headgate
assert all(jax.config.values[name] == value for name, value in settings.items())
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert set(loaded.split()) - {"jax", "numpy", "einops"} == {"jax_headgate"}


def test_imports_run_one_way():
    edges = set()
    for path in ROOT.rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if parts[0] in ORDER and isinstance(node, ast.ImportFrom) and node.level == len(parts):
                targets = [node.module.split(".")[0]] if node.module else [alias.name for alias in node.names]
                edges.update((parts[0], target) for target in targets)
    assert ("_engine", "_stages") in edges
    assert not [(user, used) for user, used in edges if ORDER.index(used) >= ORDER.index(user)]


def test_docstring_examples_run():
    names = [info.name for info in pkgutil.walk_packages([str(ROOT)], "jax_headgate.") if "__main__" not in info.name]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 5
    assert not sum(result.failed for result in results)


@pytest.mark.parametrize("name", jax_headgate.__all__)
def test_public_names_are_documented(name):
    assert getattr(jax_headgate, name).__doc__
