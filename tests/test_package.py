import doctest
import importlib
import pkgutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import plain
import pytest
import tiny

import jax_headgate

ROOT = Path(jax_headgate.__file__).parent
MODULES = [info.name for info in pkgutil.walk_packages([str(ROOT)], "jax_headgate.") if "__main__" not in info.name]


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


def test_docstring_examples_run(checkpoint, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Each answer is the tiny model's likeliest token, so that heads matter to it.
    prompts = [row["prompt"] for row in tiny.rows("causal")]
    rows = [{"prompt": prompt, "answer": [int(plain.forward(prompt)[0][-1].argmax())]} for prompt in prompts]
    names = {
        "hg": jax_headgate,
        "np": np,
        "CHECKPOINT": checkpoint("gpt2"),
        "experiment": tiny_model().experiment(rows),
    }
    results = [doctest.testmod(importlib.import_module(name), extraglobs=names) for name in MODULES]
    assert sum(result.attempted for result in results) > 30
    assert not sum(result.failed for result in results)


@pytest.mark.parametrize("name", jax_headgate.__all__)
def test_public_names_are_documented_with_an_example(name):
    assert ">>>" in getattr(jax_headgate, name).__doc__
