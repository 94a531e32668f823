"""`headgate check`: its table, its exit status and its file. `tests/check/` has the paths themselves."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from jax_headgate._check import run as checking
from jax_headgate._check import shapes
from jax_headgate._check.paths import PATHS, CheckedPath
from jax_headgate._check.throughput import Case, time_sweep
from jax_headgate._cli import main

TABLES = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/table.py"))["tables"]
EARLIER_RESULTS = Path(__file__).parents[1] / "data/earlier_throughput.json"


def with_errors(name, *errors):
    return CheckedPath(name, lambda _: np.array(errors), {"float32": 0.01})


def crash(*_):
    raise RuntimeError("the driver is too old\nand here is its log")


@pytest.fixture
def check(headgate, monkeypatch, capsys):
    """Runs the command on some stand-in paths, with stand-in times, and returns its status and output."""

    def stand_in_times(case, *_):
        return {**case._asdict(), "heads": 8, "of": 32, "first_s": 3, "warm_s": 0.5, "patch_s": 0.25, "share": 0.8}

    monkeypatch.setattr(checking, "time_sweep", stand_in_times)
    monkeypatch.setattr(checking, "matmul_rate", lambda *_: 2e11)

    def run(paths, *flags):
        monkeypatch.setattr(checking, "PATHS", paths)
        return main(["check", *flags]), *capsys.readouterr()

    return run


def line_of(text, name):
    (line,) = [line for line in text.splitlines() if line.startswith(f"  {name} ")]
    return line.split()[1:]


def test_right_numbers_give_status_0_and_a_row_of_the_table(check):
    status, out, err = check([with_errors("close", 0.001, 0.002, 0.009)], "--out", "new/mine.json")
    assert (status, err) == (0, "")
    assert line_of(out, "close") == ["float32", "2.0e-03", "9.0e-03", "1e-02", "ok"]
    assert "160 GFLOP/s, which is 80% of the device's float32 matmul rate of 200 GFLOP/s" in out
    assert "interpret mode" in out

    tables = TABLES(["new/mine.json", EARLIER_RESULTS])
    assert "| all 1 right | 0.2 float32" in tables and "| float32 | 8 of 32 | 0.5 | 0.25 | 80% |" in tables
    assert "| 2.03 (91%) |" in tables


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        (with_errors("bad", 0.0, 0.0, 0.011), "WRONG"),
        (with_errors("bad", 0.0, np.nan, 0.0), "WRONG"),
        (with_errors("bad", 0.0, np.inf, 0.0), "WRONG"),
        (with_errors("bad"), "CRASHED"),
        (CheckedPath("bad", crash, {"float32": 0.01}), "CRASHED (RuntimeError: the driver is too old)"),
    ],
)
def test_one_wrong_path_gives_status_1_and_the_others_still_run(check, path, shown):
    status, out, err = check([path, with_errors("good", 0.0)], "--out", "mine.json")
    assert status == 1 and err.endswith("what failed the check: bad in float32\n")
    assert shown in " ".join(line_of(out, "bad")) and line_of(out, "good")[-1] == "ok"

    (result,) = json.loads(Path("mine.json").read_text(), parse_constant=crash)
    assert [each["right"] for each in result["checks"]] == [False, True]
    assert "| **wrong:** bad in float32 |" in TABLES(["mine.json"])


def test_a_timed_sweep_that_crashes_fails_the_check_and_keeps_the_errors(check, monkeypatch):
    monkeypatch.setattr(checking, "time_sweep", crash)
    status, _, err = check([with_errors("good", 0.0)], "--out", "mine.json")
    assert status == 1 and "timed sweep in float32; timed sweep in bfloat16" in err
    assert "**wrong:** timed sweep in float32" in TABLES(["mine.json"])


def test_a_file_that_cannot_be_written_is_refused_before_any_work(check):
    paths, before = [with_errors("good", 0.0)], Path("rows.csv").read_text()
    for out, cause in {"rows.csv": "--overwrite", ".": "is a folder", "rows.csv/mine.json": "rows.csv"}.items():
        status, printed, err = check(paths, "--out", out)
        assert (status, printed) == (1, "") and cause in err
    assert Path("rows.csv").read_text() == before
    assert check(paths, "--out", "rows.csv", "--overwrite")[0] == 0
    assert json.loads(Path("rows.csv").read_text())[0]["checks"][0]["right"]


@pytest.mark.slow
def test_the_whole_command_passes_offline_on_two_devices(tmp_path):
    command = [sys.executable, "-m", "jax_headgate", "check", "--out", "mine.json"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout

    (result,) = json.loads((tmp_path / "mine.json").read_text())
    checked = {(each["path"], each["dtype"]) for each in result["checks"]}
    in_both_dtypes = {(path.name, dtype) for path in PATHS for dtype in ("float32", "bfloat16")}
    # The kernel is the same in both dtypes, so it is checked once.
    assert checked == in_both_dtypes - {("fused attention kernel", "bfloat16")}
    assert [sweep["dtype"] for sweep in result["sweeps"]] == ["float32", "bfloat16"]
    assert f"| all {len(checked)} right |" in TABLES([tmp_path / "mine.json"])


def test_one_head_is_timed_however_slow_the_device_is(monkeypatch):
    monkeypatch.setitem(shapes.CONFIGS, "tiny", {"model_type": "gpt2", "n_embd": 8, "n_head": 2, "n_layer": 2})
    entry = time_sweep(Case("tiny", "float32", 1, 4), jax.local_devices()[0], rate=1.0, longest=1.0, warm_seconds=0)
    assert (entry["heads"], entry["of"]) == (1, 4)
