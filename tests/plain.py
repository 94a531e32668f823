"""The tiny GPT-2 in float64 NumPy: one sequence at a time, with nothing shared, packed or skipped."""

import numpy as np
import tiny

STORED = tiny.stored("gpt2")
W = {name.removeprefix("transformer."): w.astype(float) for name, w in tiny.weights(STORED["shapes"]).items()}
SHAPE = 3, 4


def _norm(x, name):
    x = x - x.mean(-1, keepdims=True)
    return x / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * W[f"{name}.weight"] + W[f"{name}.bias"]


def _linear(x, name):
    return x @ W[f"{name}.weight"] + W[f"{name}.bias"]


def _log_softmax(x):
    return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)


def forward(tokens, gates=1.0, reference=0.0):
    """Log-probabilities, and head outputs `(layer, head, time, dim)`. Gates are `(layer, head, time)`."""
    n = len(tokens)
    gates, reference = np.broadcast_to(gates, (*SHAPE, n)), np.broadcast_to(reference, (*SHAPE, n, 4))
    x, outputs = W["wte.weight"][tokens] + W["wpe.weight"][:n], np.zeros((*SHAPE, n, 4))
    for layer in range(SHAPE[0]):
        at = f"h.{layer}"
        qkv, gated = np.split(_linear(_norm(x, f"{at}.ln_1"), f"{at}.attn.c_attn"), 3, axis=1), []
        for head in range(SHAPE[1]):
            q, k, v = (part[:, 4 * head : 4 * head + 4] for part in qkv)
            outputs[layer, head] = np.exp(_log_softmax(np.where(np.tri(n), q @ k.T / 2, -np.inf))) @ v
            g = gates[layer, head, :, None]
            gated.append(g * outputs[layer, head] + (1 - g) * reference[layer, head])
        x = x + _linear(np.hstack(gated), f"{at}.attn.c_proj")
        u = _linear(_norm(x, f"{at}.ln_2"), f"{at}.mlp.c_fc")
        x = x + _linear(u / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (u + 0.044715 * u**3))), f"{at}.mlp.c_proj")
    return _log_softmax(_norm(x, "ln_f") @ W["wte.weight"].T), outputs


def metric(rows, gates=None, ablation="zero"):
    """The default metric of each row. Gates are as an `Experiment` takes them."""
    gates = np.ones(SHAPE) if gates is None else np.asarray(gates, float)
    gates = gates.reshape(*SHAPE, *(1,) * (4 - gates.ndim), *gates.shape[2:])
    longest = max(len(row["prompt"]) for row in rows)
    if ablation == "mean":
        mean = np.concatenate([forward(row["prompt"])[1] for row in rows], axis=2).mean(2, keepdims=True)

    def score(index, row, answer):
        tokens, start = row["prompt"] + answer[:-1], longest - len(row["prompt"])
        own = gates[:, :, index % gates.shape[2]]
        reference = mean if ablation == "mean" else 0.0
        if ablation in ("patch", "template"):
            peers = [row] if ablation == "patch" else [r for r in rows if r["template"] == row["template"]]
            reference = np.mean([forward(peer["counterfactual"] + answer[:-1])[1] for peer in peers], axis=0)
        scores = forward(tokens, own[..., start : start + len(tokens)] if own.shape[2] > 1 else own, reference)[0]
        return sum(scores[len(row["prompt"]) - 1 + i, token] for i, token in enumerate(answer))

    return np.array(
        [
            score(i, row, row["answer"]) - (score(i, row, row["wrong_answer"]) if "wrong_answer" in row else 0)
            for i, row in enumerate(rows)
        ]
    )


def effect(rows, gates, ablation="zero"):
    return metric(rows, gates, ablation) - metric(rows, None, ablation)


def off(*indices, shape=SHAPE):
    gates = np.ones(shape)
    for index in indices:
        gates[index] = 0
    return gates
