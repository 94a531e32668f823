"""Run every example in the README and the docs, as a reader would: in order, in an empty folder."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jax_headgate

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NUMBER = r"[-+]?\d+(?:\.\d+)?(?:e[-+]\d+)?"


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text("utf-8"))


@pytest.mark.docs
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "(?:python|bash)")], ids=lambda page: page.stem
)
def test_examples_run(page, tmp_path, users_environment):
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    environment = {**users_environment, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    # The set-up commands are run by CI itself.
    commands = [["bash", "-ec", block] for block in blocks(page, "bash") if "pip install" not in block]
    printed = ""
    for command in [[sys.executable, "-c", "\n".join(blocks(page, "python"))], *commands]:
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        if "no network connection to the hub" in done.stderr:
            pytest.skip("offline")
        assert done.returncode == 0, done.stderr
        printed += done.stdout
    print(printed)
    for shown in blocks(page, "output"):
        assert is_among(shown, printed), f"the page shows\n{shown}\nbut it printed\n{printed}"


def is_among(shown, printed):
    """Whether the lines `shown` follow each other in `printed`. A number may be off by rounding."""

    def same(wanted, found):
        # A head's name has the form of a number, but no sign and no more than two digits after its point.
        if re.fullmatch(r"[-+]?\d+\.\d{3,}|[-+]\d+\.\d+", wanted) and re.fullmatch(NUMBER, found):
            return abs(float(wanted) - float(found)) <= 0.002 + 2 * 10.0 ** -len(wanted.partition(".")[2])
        return wanted == found

    wanted, found = (re.findall(rf"{NUMBER}|\S", text) for text in (shown, printed))
    return any(all(map(same, wanted, found[start:])) for start in range(len(found) - len(wanted) + 1))


def test_shown_output_may_differ_only_by_rounding():
    assert is_among("9.6  -0.331\n", "head effect\n9.6 -0.3304 0.1\n")
    assert not any(is_among("9.6  -0.331\n", printed) for printed in ("9.7 -0.331", "9.6 0.331", "9.6 -0.34", "9.6"))


def test_the_api_page_has_each_public_name_once():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    described = re.findall(r"(?m)^\| \[`(\w+)`\]", page)
    rendered = re.findall(r"(?m)^::: jax_headgate\.(\w+)$", page)
    assert sorted(described) == sorted(rendered) == sorted(jax_headgate.__all__)


@pytest.mark.docs
def test_the_command_with_no_model_or_prompts_matches_the_reference(tmp_path, hub_model, users_environment):
    reference = json.loads((ROOT / "tests/data/reference/gpt2.ioi_32.zero.json").read_text())
    hub_model(reference["model"])
    command = [Path(sys.executable).with_name("headgate"), "sweep", "--only", "10.*,11.*"]
    subprocess.run(command, cwd=tmp_path, env=users_environment, check=True)
    (folder,) = tmp_path.iterdir()
    np.testing.assert_allclose(jax_headgate.load_run(folder).effect[10:], reference["effect"]["attn"][10:], atol=1e-3)


@pytest.mark.docs
def test_the_notebook_prints_and_draws_what_it_shows(tmp_path, hub_model, users_environment):
    hub_model("distilbert/distilgpt2")
    shutil.copy(ROOT / "docs/tour.ipynb", tmp_path)
    command = [Path(sys.executable).with_name("jupyter-execute"), "--inplace", "tour.ipynb"]
    subprocess.run(command, cwd=tmp_path, env=users_environment, check=True)

    def outputs(folder):
        cells = json.loads((folder / "tour.ipynb").read_bytes())["cells"]
        found = [output for cell in cells for output in cell.get("outputs", ())]
        printed = ["".join(output["text"]) for output in found if output.get("name") == "stdout"]
        return printed, sum("image/png" in output.get("data", ()) for output in found)

    (shown, n_shown), (printed, n_drawn) = outputs(ROOT / "docs"), outputs(tmp_path)
    assert n_drawn == n_shown >= 3
    assert is_among(shown[0], printed[0])
    # Rounding on another processor may change which heads are learned, but not how well they do.
    assert float(re.search(rf"faithfulness ({NUMBER})", printed[1])[1]) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text("utf-8")))
    assert not [target for target in targets if not (page.parent / target).exists()]
