"""Several devices and processes give one device's results, and share the work."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import plain
import plain_parts
import pytest
import tiny

ROWS = tiny.rows("causal")


def start(count, *command):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    return subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.PIPE, text=True, env=environment)


def finish(process):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return output


def checked(process):
    report = json.loads(finish(process).splitlines()[-1])
    np.testing.assert_allclose(report["effects"], plain.STORED["zero"], atol=5e-5)
    np.testing.assert_allclose(report["baseline"], plain.STORED["baseline"], atol=5e-5)
    for value, slopes in zip((1.0, 0.5), report["slopes"]):
        step = 1e-5 * (1 - plain.off((0, 1)))
        wanted = (plain.metric(ROWS, value + step) - plain.metric(ROWS, value - step)).sum() / 2e-5
        assert slopes[0][1][0] == pytest.approx(wanted, abs=5e-4)
    return report


def loopback():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


SCRIPT = Path(__file__).with_name("on_devices.py")


@pytest.mark.parametrize("count", [5, 8])
def test_local_devices_share_a_sweep(checkpoint, count):
    report = checked(start(count, SCRIPT, checkpoint("gpt2"), "copied"))
    assert report["devices"] == len(report["work"]) == count
    assert sum(report["work"].values()) == 12
    if count == 5:
        assert report["edges"] == [5, pytest.approx(plain_parts.effect(ROWS, {"1.2->out": 0}).mean(), abs=5e-5)]


def test_sharded_weights(checkpoint):
    report = checked(start(4, SCRIPT, checkpoint("gpt2"), "sharded"))
    assert (report["devices"], report["part_of_weight"], report["work"]) == (4, 0.25, {"0 1 2 3": 12})
    assert report["core"] == [[1, 2, 8], True]


def test_two_processes_share_a_sweep(checkpoint):
    address = loopback()
    processes = [start(1, SCRIPT, checkpoint("gpt2"), "copied", address, index) for index in range(2)]
    reports = [checked(process) for process in processes]
    shares = [sum(report["work"].values()) for report in reports]
    assert sum(shares) == 12 and min(shares) >= 4
    assert [report["devices"] for report in reports] == [2, 2]


def test_one_of_two_commands_writes_the_results(checkpoint, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,answer\nw5 w6 w7,w4\nw8 w9,w10\n")
    address, command = loopback(), ["-m", "jax_headgate", "sweep", checkpoint("gpt2"), tmp_path / "rows.csv"]
    processes = [start(1, *command, "--out", tmp_path / "out", "--distributed", f"{address},2,{i}") for i in range(2)]
    assert ["wrote" in finish(process) for process in processes] == [True, False]
    run = json.loads((tmp_path / "out" / "run.json").read_text())
    rows = [{"prompt": [5, 6, 7], "answer": [4]}, {"prompt": [8, 9], "answer": [10]}]
    assert (run["devices"], run["baseline"]) == (2, pytest.approx(plain.metric(rows).mean(), abs=1e-5))
    assert not list((tmp_path / "out").glob("progress*"))
