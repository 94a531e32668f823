import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import plain
import pytest
import tiny
from cli.helpers import ROWS

import jax_headgate as hg
from jax_headgate._engine import Gradients
from jax_headgate._engine.placed import PlacedChain

COMMANDS = ["sweep", "ablate", "rank", "pairs", "shapley", "paths", "circuit", "direct", "attention", "prune", "heads"]
COMMANDS += ["generate", "compare", "report", "check"]


def stored(folder="out"):
    with open(f"{folder}/run.json") as run, open(f"{folder}/heads.csv") as table:
        return json.load(run), list(csv.DictReader(table))


def test_a_sweep_prints_and_stores_its_results(headgate):
    printed = headgate("sweep MODEL --ablate patch rows.csv --out out")
    run, table = stored()
    assert sorted(os.listdir("out")) == ["heads.csv", "heatmap.png", "report.html", "run.json", "scores.npz"]
    assert list(table[0]) == ["stack", "layer", "head", "effect", "stderr"]
    for row in table:
        wanted = plain.effect(ROWS, plain.off((int(row["layer"]), int(row["head"]))), "patch").mean()
        assert (row["stack"], float(row["effect"])) == ("attn", pytest.approx(wanted, abs=2e-5))
    assert (len(table), run["format_version"], run["settings"]["ablation"], run["devices"]) == (12, 1, "patch", 1)
    assert run["baseline"] == pytest.approx(plain.metric(ROWS).mean(), abs=2e-5)
    assert "prompt ['w5', 'w6'" in printed and "baseline" in printed and hg.load_run("out").top(1)[0][0] in printed


def test_parts_positions_and_references(headgate, tiny_model):
    lines = ["prompt,counterfactual,answer,wrong_answer,at_X", "w5 w6 w7,w8 w6 w7,w4,w9,w6", "w7 w5,w9 w5,w4,w6,w7"]
    Path("named.csv").write_text("\n".join(lines))
    Path("other.txt").write_text("w10 w11 w12\nw13\n")

    def same(folder, scores):
        np.testing.assert_allclose(hg.load_run(folder).effect, scores.effect, atol=1e-6)
        assert stored(folder)[0]["format_version"] == 2

    model = tiny_model()
    assert "X is token 1, 'w6'" in headgate("sweep MODEL named.csv --parts mlp --restore --only 'mlp.*@X' --out a")
    same("a", hg.sweep(model.experiment("named.csv", parts="mlp", restore=True), only="mlp.*@X"))
    headgate("ablate MODEL named.csv --heads 0.1 --reference other.txt --metric probability --out b")
    same("b", hg.ablate(model.experiment("named.csv", reference="other.txt", metric="probability"), "0.1"))
    headgate("direct MODEL named.csv --parts head,mlp --out c")
    same("c", hg.direct(model.experiment("named.csv", parts="head,mlp")))
    headgate("paths MODEL named.csv --into out --out d")
    same("d", hg.paths(model.experiment("named.csv"), "out"))
    assert "Induction score" in headgate("heads MODEL --kinds --out e")
    same("e/previous", hg.head_kinds(model)["previous"])

    for _ in range(2):
        headgate("attention MODEL other.txt --heads 1.2 --out f")
    with np.load("f/attention.npz") as arrays:
        np.testing.assert_array_equal(arrays["1.2"], hg.attention(model.experiment("other.txt", metric="kl"))["1.2"])
        assert arrays["tokens"][1].tolist() == ["", "", "w13"]
    assert "different run" in headgate("attention MODEL other.txt --heads 1.3 --out f", code=1)
    assert "--parts mlp" in headgate("ablate MODEL named.csv --heads mlp.1", code=1)


def test_a_circuits_graph_is_evaluated_again(headgate):
    headgate("circuit MODEL rows.csv --test rows.csv --parts edge --metric kl --steps 2 --out a")
    headgate("ablate MODEL rows.csv --graph a/graph.json --ablate zero --metric kl --out b")
    assert stored("b")[0]["faithfulness"] == pytest.approx([stored("a")[0]["faithfulness"]], abs=1e-4)


def test_texts_are_shown_and_stored_beside_a_control(headgate, tiny_model):
    model, prompts = tiny_model(), ["w5 w6 w7", "w13 w14", "w9"]
    whole = model.generate(prompts, max_new_tokens=6)
    answers = [whole[0].split()[0].upper(), whole[1].split()[-1], "w"]
    Path("texts.csv").write_text("prompt,answer\n" + "\n".join(map(",".join, zip(prompts, answers))))
    line = "generate MODEL texts.csv --heads '0.*' --controls 2 --max-new-tokens 6 --out out"
    printed, scores = headgate(line), hg.load_run("out")
    controls = scores.settings["controls"]
    assert [len(set(names) - set(scores.settings["heads"])) for names in controls] == [4, 4]
    wanted = model.generate(prompts, [model.layout.gates(off=names) for names in ([], "0.*", *controls)], 6)
    with open("out/texts.csv", encoding="utf-8-sig") as file:
        assert [row[3:] for row in csv.reader(file)][1:] == list(map(list, zip(*wanted)))
    rates = [np.mean([answer.lower() in text.split() for answer, text in zip(answers, each)]) for each in wanted]
    assert list(scores.details["rates"].values()) == pytest.approx(rates) and rates[0] == 2 / 3 != rates[1]
    assert (
        repr(wanted[1][0])[:12] in printed and "with every head: 67%" in printed and stored()[0]["format_version"] == 2
    )

    assert "lack the answer were cut off at 6 tokens" in printed

    Path("texts.csv").write_text("prompt,answer\n" + "\n".join(f"{prompt},w4" for prompt in prompts))
    assert "different run" in headgate(line, code=1)
    headgate(line + " --overwrite --columns answer= --ablate mean")
    assert hg.load_run("out").settings["metric"] == "share of unchanged texts"
    assert "--max-new-tokens" in headgate("generate MODEL texts.csv --heads 0.1", code=1)
    assert "1 to 6 heads" in headgate("generate MODEL texts.csv --heads '[01].*'", code=1)


def test_a_report_and_a_comparison_touch_no_other_run(headgate):
    headgate("sweep MODEL rows.csv --out out")
    before = Path("out/report.html").read_bytes()
    assert hg.load_run("out").details["attention"].keys() == set(hg.load_run("out").layout.names)
    Path("out/report.html").unlink()
    headgate("report out")
    assert Path("out/report.html").read_bytes() == before
    assert "rank correlation (Spearman): 1" in headgate("compare out out")
    assert "one of the runs" in headgate("compare out out --out out --overwrite", code=1)
    assert "no finished run" in headgate("report nowhere", code=1) and not Path("nowhere").exists()


def test_the_other_analyses(headgate):
    headgate("ablate MODEL rows.csv --keep 0.1,2.3 --out a")
    wanted = plain.effect(ROWS, 1 - plain.off((0, 1), (2, 3))).mean()
    assert stored("a")[0]["effect"] == pytest.approx(wanted, abs=2e-5)
    headgate("rank MODEL rows.csv --top 2 --out b")
    assert {row["exact"] for row in stored("b")[1]} == {"exact", "estimated"}
    headgate("pairs MODEL rows.csv --heads 0.1,2.3 --out c")
    headgate("shapley MODEL rows.csv --heads 0.1,2.3 --out d")
    assert np.nansum(hg.load_run("d").effect) == pytest.approx(np.triu(hg.load_run("c").effect).sum(), abs=1e-5)
    headgate("sweep MODEL rows.csv --by position --metric loss --out e")
    assert hg.load_run("e").details["tokens"] == ["w5", "w6", "w7", "w8", "w9", "w10", "w11"]


def test_a_circuit_goes_on_after_an_interruption(headgate, monkeypatch):
    line = "circuit MODEL rows.csv --test rows.csv --columns wrong_answer= --steps 8 --out "
    headgate(line + "whole")
    backward, calls = Gradients._backward, []

    def interrupted(*args):
        calls.append(1)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return backward(*args)

    monkeypatch.setattr(Gradients, "_backward", interrupted)
    assert "interrupted" in headgate(line + "out", 130)
    assert "unfinished run" in headgate(line + "out --seed 1", 1)
    assert "going on" in headgate(line + "out")
    assert len(calls) == 8 + 1
    assert stored()[1] == stored("whole")[1]
    assert (stored()[0]["heads"], stored()[0]["held_out"]) == (stored("whole")[0]["heads"], [4, 5, 6, 7])


def test_a_full_disk_at_the_end_loses_no_work(headgate, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "No space left" in headgate("sweep MODEL rows.csv --out out", 1)
    monkeypatch.setattr(PlacedChain, "launch", None)
    headgate("sweep MODEL rows.csv --out out")
    assert hg.load_run("out").effect[1, 1] == pytest.approx(plain.effect(ROWS, plain.off((1, 1))).mean(), abs=2e-5)


def test_another_runs_folder_is_left_alone(headgate, tmp_path):
    headgate("sweep MODEL rows.csv --out out")
    before = stored()
    headgate("sweep MODEL rows.csv --out out")
    assert "different run" in headgate("sweep MODEL rows.csv --out out --bos", 1)
    (tmp_path / "rows.csv").write_text((tmp_path / "rows.csv").read_text().rpartition("\n")[0])
    assert "different run" in headgate("sweep MODEL rows.csv --out out", 1)
    assert stored() == before
    headgate("sweep MODEL rows.csv --out out --overwrite")
    assert stored()[0]["baseline"] != before[0]["baseline"]


def test_a_model_that_does_not_do_the_task_gets_a_warning(headgate):
    assert "may not do this task" not in headgate("ablate MODEL rows.csv --heads 0.0")
    swapped = "--columns answer=wrong_answer,wrong_answer=answer"
    assert "may not do this task" in headgate(f"ablate MODEL rows.csv --heads 0.0 {swapped}")


def test_pruned_models_work_in_every_command(headgate, checkpoint):
    headgate("prune MODEL --heads 0.0,2.1 --out small")
    assert "10 heads in 3 layers" in headgate("heads small")
    assert "--overwrite" in headgate("prune MODEL --heads 1.1 --out small", 1)
    assert "never overwritten" in headgate("prune small --heads 1.1 --out small --overwrite", 1)
    headgate("prune small rows.csv --fraction 0.2 --rounds 2 --out smaller")
    removed = ["0.0", "2.1", *stored("smaller")[0]["heads"]]
    assert "8 heads in 3 layers" in headgate("heads smaller")
    headgate("ablate smaller rows.csv --keep , --out out")
    layout = hg.load_model(checkpoint("gpt2")).layout
    assert stored()[0]["baseline"] == pytest.approx(plain.metric(ROWS, layout.gates(off=removed)).mean(), abs=1e-4)


def test_heads_needs_only_a_config(headgate, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny.stored("t5")["config"]))
    assert "24 heads in 6 layers; stacks: encoder, decoder, cross" in headgate("heads .")


@pytest.mark.parametrize(
    ("line", "content", "message"),
    [
        ("sweep MODEL absent.csv", "", "absent.csv"),
        ("sweep ./absent rows.csv", "", "no model folder"),
        ("sweep rows.csv", "", "model before the prompts"),
        ("sweep MODEL bad.csv", "prompt\nw5\n", "no answer column"),
        ("sweep MODEL bad.csv", "text,answer\nw5,w4\n", "with --columns prompt=NAME,answer=NAME"),
        ("rank MODEL rows.csv --metric kl", "", "with --steps 4 or more"),
        ("sweep MODEL bad.csv", f"prompt,answer\nw5,w4\n{'w5 ' * 40},w4\n", "row 2"),
        ("sweep MODEL bad.csv --ablate patch", "prompt,answer,counterfactual\nw5,w4,w6 w7\n", "row 1"),
        ("ablate MODEL rows.csv --heads 9.9", "", "unknown head '9.9'"),
        ("pairs MODEL rows.csv --heads 0.0", "", "at least 2"),
        ("sweep MODEL rows.csv --memory 1kB", "", "raise --memory"),
        ("sweep MODEL rows.csv --devices 99", "", "not 99"),
        ("prune MODEL --fraction 0.5 --out out", "", "needs PROMPTS"),
    ],
)
def test_faults_get_one_line_and_leave_nothing(headgate, tmp_path, line, content, message):
    (tmp_path / "bad.csv").write_text(content)
    assert message in headgate(line, 1)
    assert sorted(os.listdir()) == ["bad.csv", "rows.csv"]


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_shows_an_example(headgate, name):
    assert f"example:\n  headgate {name}" in headgate(f"{name} --help")


def test_as_a_process_it_pipes_plain_text_and_caches_programs(headgate, checkpoint, tmp_path):
    def run(model, **environment):
        environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path), "LC_ALL": "C", **environment}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        command = [sys.executable, "-m", "jax_headgate", "ablate", str(model), "rows.csv", "--heads", "0.0"]
        return subprocess.run(command, capture_output=True, env=environment | {"PYTHONPATH": os.pathsep.join(sys.path)})

    done = run(checkpoint("gpt2"))
    assert done.returncode == 0 and b"baseline" in done.stdout
    assert not set(b"\r\x1b") & set(done.stdout + done.stderr)
    cached = sorted((tmp_path / "jax_headgate").glob("*-cache"))
    assert len(cached) >= 3

    for path in cached:
        os.truncate(path, 10)
    done = run(checkpoint("gpt2"))
    assert done.returncode == 0 and b"cache" not in done.stderr
    assert all(path.stat().st_size > 10 for path in cached if path.exists())

    offline = run("gpt2", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path / "hub"))
    assert offline.returncode == 1 and b"Traceback" not in offline.stderr
    assert b"no network" in offline.stderr.splitlines()[-1]


def test_a_folder_serves_one_run_at_a_time(headgate, tmp_path):
    (tmp_path / "out").mkdir()
    hold = "import filelock\nwith filelock.FileLock('out/.headgate-lock'): print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        for line in ("ablate MODEL rows.csv --heads 0.0", "prune MODEL --heads 0.0"):
            assert "another run is using out" in headgate(f"{line} --out out --overwrite", 1)
        other.kill()
    headgate("ablate MODEL rows.csv --heads 0.0 --out out")
    assert sorted(os.listdir("out")) == ["effects.png", "heads.csv", "report.html", "run.json", "scores.npz"]


def test_only_files_that_a_run_wrote_are_removed(headgate, tmp_path):
    headgate("sweep MODEL rows.csv --out out")
    mine = ["curve.png", "model_backup.safetensors", "progress-my-notes.sqlite", "progress-my-notes.sqlite.bak"]
    for name in mine:
        (tmp_path / "out" / name).write_text("mine")
    headgate("ablate MODEL rows.csv --heads 0.0 --out out --overwrite")
    assert not (tmp_path / "out/heatmap.png").exists()
    headgate("prune MODEL --heads 0.0 --out out --overwrite")
    assert sorted(os.listdir("out")) == sorted([*mine, "config.json", "model.safetensors", "tokenizer.json"])


def test_two_spellings_of_a_model_are_one_run(headgate):
    headgate("ablate MODEL rows.csv --heads 0.0@-1 --out out")
    before = stored()[1]
    headgate("ablate MODEL/ rows.csv --heads 0.0@-1 --out out")
    assert stored()[1] == before and before[0]["set"] == "without 0.0@-1"


def test_a_file_with_no_header_in_a_code_page_with_a_bad_row(headgate, tmp_path):
    (tmp_path / "odd.csv").write_bytes("w5;w6;w4;é\nw5;w7;zebra;x\nw8;w9;w4;x\n".encode("cp1252"))
    line = "ablate MODEL odd.csv --heads 0.0 --prompt '{1} {2}' --columns answer=3 --out out"
    assert "--encoding cp1252" in headgate(line, 1)
    assert "row 2" in headgate(f"{line} --encoding cp1252", 1)
    assert "1 of 3 rows were left out: row 2" in headgate(f"{line} --encoding cp1252 --skip-bad-rows")
    wanted = plain.metric([{"prompt": ids, "answer": [4]} for ids in ([5, 6], [8, 9])])
    np.testing.assert_allclose(hg.load_run("out").baseline_per_example, wanted, atol=2e-5)
    assert stored()[0]["settings"]["skipped_rows"][0]["row"] == 2


def test_escapes_in_a_pattern_are_what_they_stand_for(headgate):
    Path("parts.csv").write_text("first,second,label\nw5,w6,w7\n")
    pattern = r"{first}\n{second}\tw8 \\n \times"
    headgate(f"ablate MODEL parts.csv --heads 0.1 --prompt '{pattern}' --columns answer=label --out out")
    assert list(hg.load_run("out").examples) == ["w5\nw6\tw8 \\n \\times"]


def test_a_repeated_flag_drops_nothing(headgate):
    assert "--heads is given twice" in headgate("ablate MODEL rows.csv --heads 0.1 --heads=0.2", 2)
    assert "mapped to both" in headgate("sweep MODEL rows.csv --columns answer=a --columns answer=b", 2)

    Path("quiz.csv").write_text("Text,Best Answer,Best Incorrect Answer\nw5 w6,w7,w8\n")
    line = "ablate MODEL quiz.csv --heads 0.1 --out out --columns prompt=text --columns 'answer=Best Answer'"
    advice = headgate(line, 1).partition("or pass ")[2].partition(" to use it")[0]
    headgate(f"{line} {advice}")
    wanted = plain.metric([{"prompt": [5, 6], "answer": [7], "wrong_answer": [8]}])
    assert hg.load_run("out").baseline == pytest.approx(wanted[0], abs=2e-5)
