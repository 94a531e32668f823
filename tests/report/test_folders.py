"""A page holds no folder of its author, and shortening the paths changes nothing else."""

import html
import shlex
from dataclasses import replace

import pytest
from report import samples
from report.reading import words

import jax_headgate as hg
from jax_headgate._report.folders import without_folders
from jax_headgate._report.page import page

IMAGES = samples.SETTINGS | {"medium": "image"}
TASK = {"row": 1, "answers": [], "n_answers": 0, "wrong_answers": [], "n_wrong_answers": 0}


def shortened(command):
    return without_folders(samples.sweep(), command)[1]


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (["gpt2", "--out=/home/o'neil/my run"], ["gpt2", "--out=my run"]),
        (["/data", "old/data/a.csv"], ["data", "old/data/a.csv"]),
        (["/data", "--prompt", "/data holds {x}"], ["data", "--prompt", "/data holds {x}"]),
        (["/m", "--stop=/m", "--labels", "/r/aww=cute"], ["m", "--stop=/m", "--labels", "/r/aww=cute"]),
        (["/data/final", "--out", "/srv/old/data/final"], ["data/final", "--out", "old/data/final"]),
        (["/srv/models/final", "--out", "final"], ["models/final", "--out", "final"]),
        (["m", "--ablate", "patch", "--out", "/home/ann/patch"], ["m", "--ablate", "patch", "--out", "patch"]),
    ],
)
def test_only_the_paths_of_a_command_change_and_they_stay_distinct(given, wanted):
    assert shlex.split(shortened(shlex.join(["headgate", "sweep", *given]))) == ["headgate", "sweep", *wanted]


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("Ann's script, /home/ann/run.py", "Ann's script, run.py"),
        ("cd /home/ann/work; python run.py data=/home/ann/*.csv", "cd work; python run.py data=*.csv"),
        (r'python /home/ann/my\ run.py "/home/ann/a b" 2>/dev/null', "python 'my run.py' 'a b' 2>/dev/null"),
    ],
)
def test_a_users_own_command_keeps_its_syntax(given, wanted):
    assert shortened(given) == wanted


def comparison_of(first, second, **fields):
    return hg.compare(
        *(samples.sweep(settings={"model": name, "ablation": "patch"}, **fields) for name in (first, second))
    )


def test_two_models_whose_paths_were_clipped_alike_keep_their_own_names():
    paths = [f"/home/ann/my-long-project/{run}/checkpoints/final-model-of-the-second-epoch" for run in "ab"]
    details = without_folders(comparison_of(*paths), None)[0].details
    for key in ("runs", "titles", "subtitles", "methods"):
        assert ["a/checkpoints" in text for text in details[key]] == [True, False]
        assert ["b/checkpoints" in text for text in details[key]] == [False, True]


def test_a_local_model_is_not_given_the_name_of_the_one_that_it_is_compared_with():
    assert "They differ in model (gpt2 against tuned/gpt2)." in words(comparison_of("gpt2", "/srv/tuned/gpt2"))


def test_a_prompt_that_holds_a_path_is_quoted_as_it_is():
    task = TASK | {"prompt": "ls /opt/a", "counterfactual": "ls /opt/a /opt/b"}
    text = words(comparison_of("/opt/a", "/opt/b", details={"task": task}), "headgate compare x y --out /opt")
    assert "“ls /opt/a”" in text and text.count("“ls /opt/a /opt/b”") == 2


def test_images_that_share_no_folder_lose_theirs():
    files = "/home/ann/a.jpg", "/mnt/ann/b.jpg", "c.jpg"
    task = TASK | {"prompt": files[0], "counterfactual": "/srv/ann/noise.jpg"}
    scores = samples.sweep(examples=files, settings=IMAGES, details={"task": task})
    assert "ann/" not in page(scores, None) and "“noise.jpg”" in words(scores)

    # A comparison has no record of the task, and only quotes it.
    unpaired = hg.compare(scores, replace(scores, examples=(files[0], "d.jpg", "e.jpg")))
    for both in (hg.compare(scores, scores), unpaired):
        assert "ann/" not in page(both, None) and "“noise.jpg”" in words(both)


def test_files_that_were_left_out_are_named_without_their_folder():
    causes = "there is no file /home/ann/my pictures/gone.jpg", "/home/ann/v1.2/bad.png is not 8/16 bits deep"
    skipped = [{"row": row, "cause": cause} for row, cause in enumerate(causes, 4)]
    warning = f"2 of 5 rows were left out: row 4: {causes[0]}; row 5: {causes[1]}"
    scores = samples.sweep(settings=IMAGES | {"skipped_rows": skipped}, details={"warnings": [warning]})
    for result in (scores, hg.compare(scores, scores)):
        text = html.unescape(page(result, None))
        assert "/home" not in text and "row 4: there is no file gone.jpg; row 5: bad.png is not 8/16 bits" in text
