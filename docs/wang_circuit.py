"""Check the indirect-object circuit of Wang et al. 2022 (arXiv 2211.00593) in GPT-2 small.

Their 26 heads keep their outputs, each at its own position. Every other head and position gets its mean over
prompts of the same template with three unrelated names.
"""

import random

import numpy as np

import jax_headgate

TEMPLATE = "When {} and {} went to the {}, {} gave a {} to"
NAMES = (
    "Alice Amy Anna Brian Daniel David Emily Emma Eric Frank George Grace Helen Jack James Jane John Karen "
    "Kate Kevin Laura Linda Lisa Lucy Mark Martin Mary Nancy Paul Peter Rachel Ruth Ryan Sarah Scott Susan Tom"
)
PLACES = "beach garden library market museum office school station store"
THINGS = "bag ball book drink gift key letter pen ring ticket"
CIRCUIT = {
    # Name movers, their backups, negative name movers, and S-inhibition heads.
    "last": "9.6 9.9 10.0  9.0 9.7 10.1 10.2 10.6 10.10 11.2 11.9  10.7 11.10  7.3 7.9 8.6 8.10",
    # Induction heads and duplicate-token heads.
    "second mention": "5.5 5.8 5.9 6.9  0.1 0.10 3.0",
    # Previous-token heads.
    "after first mention": "2.2 4.11",
}

rng, rows = random.Random(0), []
for index in range(96):
    subject, receiver, a, b, c = rng.sample(NAMES.split(), 5)
    place, thing = rng.choice(PLACES.split()), rng.choice(THINGS.split())
    first, second = (subject, receiver) if index % 2 else (receiver, subject)
    rows.append(
        {
            "prompt": TEMPLATE.format(first, second, place, subject, thing),
            "counterfactual": TEMPLATE.format(a, b, place, c, thing),
            "answer": receiver,
            "wrong_answer": subject,
            "template": "when",
        }
    )

model = jax_headgate.load_model("openai-community/gpt2")
experiment = model.experiment(rows, ablation="template")
gates = np.zeros((*model.layout.shape, len(rows), len(experiment.positions)))
for index, row in enumerate(rows):
    tokens = np.array(model.encode(row["prompt"]))
    first, second = np.flatnonzero(tokens == model.encode(" " + row["wrong_answer"])[0])
    for where, position in (("last", -1), ("second mention", second), ("after first mention", first + 1)):
        for layer, head in model.layout.indices(CIRCUIT[where]):
            gates[layer, head, index, position] = 1

scores = jax_headgate.ablate(experiment, gates=[gates], faithfulness=True)
kept = 1 + scores.effect[0] / scores.baseline
print(f"{gates.any(axis=(2, 3)).sum()} heads keep {kept:.0%} of a logit difference of {scores.baseline:.2f}")
print(f"faithfulness {scores.faithfulness[0]:.2f}")
assert 0.80 <= kept <= 0.95
