"""Programs written against a release keep working, and what it stored opens whole."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jax_headgate as hg
from jax_headgate._cli import main

RELEASES = [path.parent for path in Path(__file__).parent.glob("*/results.json")]
ANALYSES = "sweep", "positions", "ablate", "rank", "pairs", "shapley", "circuit", "prune"
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def results(folder):
    return json.loads((folder / "results.json").read_text())


def test_its_program_computes_the_same(release, tmp_path):
    shutil.copytree(release / "model", tmp_path / "model")
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "XDG_CACHE_HOME": str(tmp_path)}
    subprocess.run([sys.executable, release / "program.py"], cwd=tmp_path, env=environment, check=True)
    found = results(tmp_path)
    for name, wanted in results(release).items():
        if np.asarray(wanted).dtype.kind == "f":
            np.testing.assert_allclose(found[name], wanted, rtol=1e-4, atol=5e-5, err_msg=name)
        else:
            assert found[name] == wanted, name


@pytest.mark.parametrize("analysis", ANALYSES)
def test_its_runs_open_whole(release, analysis):
    folder, wanted = release / "runs" / analysis, results(release)
    scores = hg.load_run(folder)
    for field in ("effect", "stderr", "per_example", "exact", "baseline_per_example", "axes", "labels", "examples"):
        np.testing.assert_array_equal(getattr(scores, field), wanted[f"{analysis}: {field}"])
    assert scores.layout.names == wanted[f"{analysis}: heads of the layout"]
    assert list(scores.to_pandas()) == (folder / "heads.csv").read_text().splitlines()[0].split(",")

    run = json.loads((folder / "run.json").read_text())
    assert (scores.analysis, scores.settings) == (analysis, run["settings"])
    for name in ("heads", "faithfulness", "fit_faithfulness", "held_out", "curve", "total", "sampling_stderr"):
        assert scores.details.get(name) == run.get(name)


@pytest.mark.parametrize("analysis", ANALYSES)
def test_its_runs_get_todays_page_and_can_be_compared(release, analysis, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys.modules["jax_headgate._cli.main"], "_set_up", lambda: None)
    folder = shutil.copytree(release / "runs" / analysis, tmp_path / "run")
    assert main(["report", str(folder)]) == 0
    assert 'id="finding"' in (folder / "report.html").read_text("utf-8")
    for path in (release / "runs" / analysis).iterdir():
        assert path.suffix in (".html", ".png") or (folder / path.name).read_bytes() == path.read_bytes()

    has_curve = analysis in ("circuit", "prune")
    assert main(["compare", str(release / "runs" / analysis), str(folder), "--out", str(tmp_path / "out")]) == has_curve
    if has_curve:
        assert "sets of its own choosing" in capsys.readouterr().err
    else:
        assert {effect for _, effect in hg.load_run(tmp_path / "out").top(1000)} == {0}


@pytest.mark.parametrize("name", ["small", "full-size"])
def test_its_pruned_models_open_whole(release, name):
    model, wanted = hg.load_model(release / "pruned" / name), results(release)
    assert model.layout.names == wanted[f"pruned {name}: heads"]
    np.testing.assert_allclose(model([model.encode("w5 w6 w7")]), wanted[f"pruned {name}: logits"], atol=5e-5)
