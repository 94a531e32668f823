"""Uses every public name, argument and flag of release a7ab9ce. Run it in a folder that holds `model/`."""

import contextlib
import csv
import io
import json
import socket
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_headgate as hg

ANSWERS = {"answer": " w16", "wrong_answer": " w20"}
ROWS = [
    {"prompt": "w5 w6 w7 w8", "counterfactual": "w5 w6 w20 w8", **ANSWERS, "template": "a"},
    {"prompt": "w5 w6 w9 w8", "counterfactual": "w21 w6 w9 w8", **ANSWERS, "template": "a"},
    {"prompt": "w13 w14 w15", "counterfactual": "w13 w22 w15", **ANSWERS, "template": "b"},
    {"prompt": "w16 w14 w17", "counterfactual": "w16 w14 w23", **ANSWERS, "template": "b"},
]
results = {}


def note(name, value):
    results[name] = np.asarray(value).tolist()


def note_scores(name, scores):
    for field in ("effect", "stderr", "per_example", "exact", "baseline", "baseline_per_example"):
        note(f"{name}: {field}", getattr(scores, field))
    for field in ("analysis", "axes", "labels", "examples"):
        note(f"{name}: {field}", getattr(scores, field))
    note(f"{name}: heads of the layout", scores.layout.names)
    note(f"{name}: entries", [scores.name(*index) for index in scores.entries()])
    note(f"{name}: top", [effect for _, effect in scores.top(k=2)])
    note(f"{name}: ablation", scores.settings["ablation"])
    if "heads" in scores.details:
        note(f"{name}: heads", scores.heads)
    if "faithfulness" in scores.details:
        note(f"{name}: faithfulness", scores.faithfulness)


def arrays():
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    heads, merged = hg.gate_heads(x=x, n_heads=2, gates=[0.5, 0.0])
    note("gate_heads: heads", heads)
    note("gate_heads: merged", merged)
    note("gate_heads_batched", hg.gate_heads_batched(x=x, n_heads=2, gates=hg.gate_sets(n_heads=2))[1])
    note("gate_sets", hg.gate_sets(3, kind="keep_one"))
    note("split_heads", hg.split_heads(x=x, n_heads=2))
    note("merge_heads", hg.merge_heads(heads=heads))


def any_function():
    draw = np.random.RandomState(0).standard_normal
    weights, x, other = (draw(shape).astype(np.float32) / 2 for shape in ((2, 4, 4), (4, 3, 4), (4, 3, 4)))

    def fn(weights, x):
        split = x.reshape(*x.shape[:2], 2, 2)
        x = x + jax.nn.dot_product_attention(split, split, split).reshape(x.shape) @ weights[0]
        return (hg.mark(x=jnp.tanh(x), n_heads=2, stack="attn") @ weights[1]).sum((1, 2))

    layout = hg.find_heads(fn, weights, x=x)
    assert isinstance(layout, hg.Layout) and hg.Layout(layers=layout.layers) == layout
    note("layout: sizes", [*layout.shape, len(layout), *layout.index(name="1.0"), *layout.indices(names="0.1")[0]])
    note("layout: names", [*layout.names, layout.name(row=1, head=1)])
    note("layout: present", layout.present)
    note("layout: gates", [layout.gates(off="0.1", scale=0.5), layout.gates(keep=["1.0"])])
    layer = layout.layers[1]
    note("layer", [layer.stack, layer.name, str(layer.index), str(layer.heads), str(layer.head_dim)])
    assert "program.py" in layer.source

    recorded = hg.record_heads(fn, weights, other)
    note("record_heads", recorded)
    note("gated", hg.gated(fn=fn, reference=recorded)(layout.gates(off="0.1"), weights, x))

    options = {"example_args": [1], "memory": 2**30, "devices": 1, "progress": False}
    experiment = hg.Experiment(
        fn,
        weights,
        x,
        ablation="template",
        counterfactual=(weights, other),
        mask=np.ones((4, 3), bool),
        templates=["a", "a", "b", "b"],
        **options,
    )
    note("Experiment: call", experiment(gates=experiment.layout.gates(off="0.0")))
    note("Experiment: positions", experiment.positions)
    note("Experiment: examples", experiment.examples)
    note_scores("Experiment", hg.sweep(experiment))


def prompts():
    with open("rows.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, ROWS[0])
        writer.writeheader()
        writer.writerows(ROWS)
    Path("ids.csv").write_text("text,correct_idx,incorrect_idx\nw5 w6,4,9\nw7 w8,4,9\n")
    row = hg.read_prompts("rows.csv")[2]
    note("read_prompts", [str(row.number), row.prompt, *row.answers, *row.wrong_answers, row.counterfactual])
    note("read_prompts: more", [row.template, str(row.pair), str(row.counterfactual_pair)])
    row = hg.read_prompts(source="ids.csv", columns={"prompt": "text"}, token_ids=True)[0]
    note("read_prompts: ids", [row.answers, row.wrong_answers])


def pretrained():
    model = hg.load_model(model="model", revision=None, dtype="float32", shard=False)
    assert isinstance(model, hg.Model)
    ids = model.encode(text="w5 w6 w7")
    note("encode", ids)
    note("decode", model.decode(ids=ids))
    note("logits", model(tokens=[ids], mask=[[True, True, True]], segments=None, decoder_tokens=None))
    note("gated model", hg.gated(model)(model.layout.gates(off="1.2"), np.array([ids])))

    options = {"bos": False, "verbatim": False, "memory": 2**30, "devices": jax.devices()[:1], "progress": False}
    experiment = model.experiment(prompts=ROWS, ablation="zero", metric="logprob", **options)
    ones = jnp.ones(model.layout.shape)
    note("gradient", jax.grad(lambda gates: experiment(gates).sum())(ones))
    note("tangent", jax.jvp(experiment, [ones], [ones])[1])
    note("custom metric", model.experiment(ROWS, metric=lambda logits, index: logits[index])())

    group = ["0.1", "1.2", "2.3"]
    analyses = {
        "sweep": hg.sweep(experiment=experiment, by="head"),
        "positions": hg.sweep(experiment, by="position"),
        "ablate": hg.ablate(experiment=experiment, heads=group, scale=0.5, faithfulness=True),
        "rank": hg.rank(experiment=experiment, top=2, candidates=4, steps=2),
        "pairs": hg.pairs(experiment=experiment, heads=group),
        "shapley": hg.shapley(experiment=experiment, heads=group, samples=4, seed=1),
        "circuit": hg.circuit(experiment=experiment, holdout=[3], sparsity=0.03, tolerance=0.2, steps=4, seed=1),
        "prune": hg.least_important(experiment=experiment, fraction=0.25, rounds=2, holdout=0.25, seed=1),
    }
    for name, scores in analyses.items():
        assert isinstance(scores, hg.Scores)
        hg.save_run(scores=scores, folder=f"runs/{name}", command="python program.py", overwrite=True)
        note_scores(name, hg.load_run(folder=f"runs/{name}"))
        note(f"{name}: columns", list(scores.to_pandas()))
    analyses["sweep"].plot().savefig("sweep.png")
    note("keep", hg.ablate(experiment, keep=group).effect)
    note("gates", hg.ablate(experiment, gates=[model.layout.gates(off=group)]).effect)
    fields = "analysis layout axes effect stderr per_example exact baseline_per_example examples labels"
    given = {field: getattr(analyses["pairs"], field) for field in [*fields.split(), "settings", "details"]}
    note_scores("Scores", hg.Scores(**given))

    for name, full_size in (("small", False), ("full-size", True)):
        folder = hg.prune(model=model, heads="0.1,2.0,2.3", folder=f"pruned/{name}", full_size=full_size)
        pruned = hg.load_model(folder)
        note(f"pruned {name}: heads", pruned.layout.names)
        note(f"pruned {name}: logits", pruned([ids]))


def headgate(line):
    (script,) = entry_points(group="console_scripts", name="headgate")
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed):
        try:
            status = script.load()(line.split())
        except SystemExit as stop:
            status = stop.code
    assert status == 0, line
    return printed.getvalue()


def commands():
    assert hg.__version__ in headgate("--version")
    assert "--revision" in headgate("sweep --help") and "--revision" in headgate("heads --help")
    assert "12 heads" in headgate("heads model")
    for line in (
        "sweep model rows.csv --by position --ablate patch --metric logprob --dtype float32",
        "sweep model rows.csv --by head --ablate mean --metric kl --memory 1GiB --devices 1 --shard",
        "ablate model rows.csv --heads 0.1 --scale 0.5 --ablate template --metric loss --bos --verbatim",
        "ablate model rows.csv --keep 0.1,1.2 --faithfulness --ablate zero",
        "ablate model ids.csv --heads 0.1 --columns prompt=text --token-ids --metric accuracy",
        "rank model rows.csv --top 2 --candidates 4 --steps 2",
        "pairs model rows.csv --heads 0.1,1.2",
        "shapley model rows.csv --heads 0.0,0.1,1.2,2.0,2.3 --samples 4 --seed 1",
        "circuit model rows.csv --holdout 0.25 --sparsity 0.03 --tolerance 0.2 --steps 4 --seed 1",
        "circuit model rows.csv --test rows.csv --steps 4",
        "prune model rows.csv --fraction 0.25 --rounds 2 --holdout 0.25 --seed 1",
        "prune model rows.csv --fraction 0.25 --rounds 1 --test rows.csv",
    ):
        headgate(f"{line} --out out --overwrite")
        note_scores(line, hg.load_run("out"))

    headgate("ablate model rows.csv --heads 0.1 --dtype bfloat16 --out coarse")
    note("bfloat16", hg.load_run("coarse").settings["dtype"])
    headgate("prune model --heads 0.1 --full-size --out zeroed")
    note("prune --heads", hg.load_model("zeroed")([[5, 6]]))

    # Only a new process can join a cluster.
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = f"127.0.0.1:{probe.getsockname()[1]},1,0"
    line = f"-m jax_headgate ablate model rows.csv --heads 0.1 --distributed {cluster} --out joined"
    subprocess.run([sys.executable, *line.split()], check=True, stdout=subprocess.DEVNULL)
    note("--distributed", hg.load_run("joined").effect)


if __name__ == "__main__":
    for part in (arrays, any_function, prompts, pretrained, commands):
        part()
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in results.items()]
    Path("results.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
