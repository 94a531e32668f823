"""A made-up result of every analysis."""

import numpy as np

from jax_headgate import compare
from jax_headgate._parts import Layer, Layout
from jax_headgate._parts.edges import EdgeLayout
from jax_headgate._scores import Scores

SETTINGS = {
    "model": "tiny",
    "revision": "abc123",
    "ablation": "patch",
    "metric": "logit difference",
    "devices": 1,
}
AXES = {"positions": ("layer", "head", "position"), "pairs": ("first", "second")}
AXES |= dict.fromkeys(("ablate", "circuit", "prune", "generate"), ("set",))


def layout(n_layers, n_heads):
    return Layout(tuple(Layer("attn", i, tuple(range(n_heads)), 8) for i in range(n_layers)))


def scores(analysis, per_example, **fields):
    per_example = np.asarray(per_example, np.float32)
    count = per_example.shape[-1]
    with np.errstate(invalid="ignore"):
        effect = per_example.mean(-1)
        stderr = per_example.std(-1, ddof=1) / count**0.5 if count > 1 else effect * np.nan
    axes = fields.pop("axes", AXES.get(analysis, ("layer", "head")))
    defaults = {
        "layout": layout(*per_example.shape[:2]) if axes[0] == "layer" else layout(12, 12),
        "effect": effect,
        "stderr": stderr,
        "exact": ~np.isnan(per_example).all(-1),
        "baseline_per_example": np.arange(1, count + 1, dtype=np.float32),
        "examples": tuple(f"prompt {i + 1}" for i in range(count)),
        "settings": SETTINGS,
    }
    return Scores(analysis=analysis, axes=axes, per_example=per_example, **defaults | fields)


def sweep(**fields):
    """Effects -4, 0.5, 2, 0, -1 and 10, with standard errors of 1, 2, 0.1, 0, 0.1 and 1, over root 3."""
    values = [
        [[-3, -4, -5], [-1.5, 0.5, 2.5], [1.9, 2, 2.1]],
        [[0, 0, 0], [-1.1, -1, -0.9], [9, 11, 10]],
    ]
    return scores("sweep", values, **fields)


def noisy(*shape):
    rng = np.random.default_rng(0)
    return rng.normal(size=(*shape[:-1], 1)) ** 3 / 4 + rng.normal(size=shape) / 4


def rank():
    values = noisy(4, 6, 8)
    exact = np.abs(values.mean(-1)) > 0.3
    return scores("rank", np.where(exact[..., None], values, np.nan), effect=values.mean(-1))


def shapley():
    values = np.full((4, 6, 8), np.nan)
    values[2, 1:4] = noisy(3, 8) + 1
    details = {"total": 3.25, "sampling_stderr": dict.fromkeys(("2.1", "2.2", "2.3"), 0.0)}
    return scores("shapley", values, exact=np.zeros((4, 6), bool), details=details)


def stacks():
    """As T5 runs, after pruning: decoder and cross layers alternate, and some heads are gone."""
    layers = [Layer("encoder", 0, (0, 1, 2, 3), 8), Layer("encoder", 1, (0, 3), 8)]
    for i in range(2):
        layers += [Layer("decoder", i, (0, 1, 2, 3), 8), Layer("cross", i, (1, 2) if i else (), 8)]
    heads = Layout(tuple(layers))
    return scores("sweep", np.where(heads.present[..., None], noisy(6, 4, 8), np.nan), layout=heads)


def positions(tokens=("It", " costs", " $5", " or", " $6")):
    labels = tuple(str(i) for i in range(-len(tokens), 0))
    return scores("positions", noisy(3, 4, len(tokens), 8), labels=labels, details={"tokens": list(tokens)})


def pairs(labels=("9.1", "9.10", "10.0")):
    values = noisy(3, 3, 8)
    return scores("pairs", values + values.transpose(1, 0, 2), labels=labels)


def ablate(labels=("9.10", "9.6,9.9", "only 9.6")):
    faithfulness = [0.5 + i for i in range(len(labels))]
    values = noisy(len(labels), 8) + np.arange(len(labels))[:, None] - 1
    return scores("ablate", values, labels=labels, details={"faithfulness": faithfulness})


def circuit():
    curve = {
        "sizes": [0, 2, 8, 144],
        "faithfulness": [0, 0.9, 1.1, 1],
        "random": [[0, 0, 0.1, 1], [0, 0.2, 0.3, 1]],
    }
    details = {"heads": ["9.6", "9.10"], "faithfulness": 0.9, "fit_faithfulness": 0.95, "held_out": [1, 4, 5]}
    return scores("circuit", [[-0.1, -0.5, -0.3]], labels=("2 heads",), details=details | {"curve": curve})


def prune():
    curve = {"fractions": [0, 0.1, 0.2], "metric": [2, 1.9, 1.5], "random": [[2, 1, 0.5], [2, 1.4, 0.1]]}
    details = {"heads": ["0.1", "3.3"], "held_out": [0, 2, 4], "curve": curve}
    values = [[-0.1, -0.2, 0], [-0.5, -0.6, -0.4]]
    return scores("prune", values, labels=("10% removed", "20% removed"), details=details)


def broken():
    values = sweep().per_example.copy()
    values[0, 1, 2], values[1, 2, 0] = np.nan, np.inf
    return scores("sweep", values, details={"warnings": ["the model does not do this task"]})


def one_example():
    return scores("sweep", np.zeros((2, 3, 1)), settings={})


def senders():
    rows = [Layer("attn", 0, (0,), 8, part="embed")]
    for i in range(2):
        rows += [Layer("attn", i, (0, 1), 4), Layer("attn", i, (0,), 8, part="mlp")]
    return Layout(tuple(rows))


def direct():
    return scores("direct", np.where(senders().present[..., None], noisy(5, 2, 8), np.nan), layout=senders())


def edges():
    every = EdgeLayout.of(senders(), parallel=False)
    return scores("sweep", noisy(len(every.names), 8), layout=every, axes=("name",), labels=tuple(every.names))


def paths():
    values = np.where(senders().present[..., None], noisy(5, 2, 8), np.nan)
    values[3:] = np.nan
    return scores("paths", values, layout=senders(), settings=SETTINGS | {"into": ["q.1.1"]})


def induction():
    values = np.array([[0.01, 0.6, 0.02], [0.3, 0.0, 0.9]])[..., None] * [0.95, 1, 1.05]
    return scores("induction", values, examples=("tokens [5 6]",) * 3, settings={"model": "tiny", "length": 8})


def edge_circuit(effects=None):
    found, every = circuit(), edges().layout
    effects = effects or {"embed->v.0.1": -1.0, "0.1->out": 0.5}
    kept = {"heads": list(effects), "edge_effects": list(effects.values()), "edge_estimates": [0] * len(every.names)}
    return scores("circuit", found.per_example, layout=every, labels=found.labels, details=found.details | kept)


def texts(written=(" Paris.", " Rome")):
    labels = "without 9.6", "control 1: without 1.1"
    details = {
        "rates": dict(zip(("with every head", *labels), (1.0, 0.5, 1.0))),
        "texts": [[" Paris.", " Oslo"], [written[0], written[1]], [" Paris.", " Oslo, then"]],
        "ended": [[True, True], [True, False], [True, False]],
        "answers": [["Paris"], ["Oslo"]],
    }
    settings = SETTINGS | {"ablation": "zero", "metric": "share with the answer", "heads": ["9.6"], "max_new_tokens": 3}
    return scores("generate", [[0, -1], [0, 0]], labels=labels, details=details, settings=settings)


def comparison(**settings):
    second = scores("sweep", 2 * noisy(4, 6, 8) + 0.1, settings=SETTINGS | settings)
    return compare(scores("sweep", noisy(4, 6, 8)), second)


EVERY = [sweep, rank, shapley, stacks, positions, pairs, ablate, circuit, prune, broken, one_example]
EVERY += [direct, edges, edge_circuit, texts, comparison, paths, induction]
