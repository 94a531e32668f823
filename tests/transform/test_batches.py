"""Examples that come in batches give the numbers of one array, and are never all in memory."""

import gc
import weakref

import jax
import numpy as np
import pytest
from transform import toys
from transform.toys import assert_close, normal

import jax_headgate as hg
from jax_headgate._engine.placed import PlacedChain

WEIGHTS, X, OTHER = toys.model_weights(), normal(0, 7, 4, 8), normal(1, 7, 4, 8)
OTHER[:, :2] = X[:, :2]
TEMPLATES = list("abababa")
MASK = np.arange(4)[None] < np.array([4, 3] * 3 + [4])[:, None]
CUTS = [slice(0, 3), slice(3, 6), slice(6, 7)]


def by_hand(x, references):
    found = []
    for g in 1 - np.eye(6, dtype=np.float32).reshape(6, 2, 1, 1, 3, 1):
        found.append(toys.score(toys.by_hand(WEIGHTS, x, lambda i, h, g=g: g[i] * h + (1 - g[i]) * references[i])))
    return np.reshape(found, (2, 3, -1)) - np.asarray(toys.metric(WEIGHTS, x))


@pytest.mark.parametrize("kind", ["mean", "patch", "restore", "template"])
def test_references_are_over_the_whole_stream(kind):
    own, others = toys.heads_by_hand(WEIGHTS, X), toys.heads_by_hand(WEIGHTS, OTHER)
    x, references = {
        "mean": (X, [heads[MASK].mean(0)[None, None] for heads in own]),
        "patch": (X, others),
        "restore": (OTHER, own),
        "template": (X, [np.stack([heads[i % 2 :: 2].mean(0) for i in range(7)]) for heads in others]),
    }[kind]

    def batches():
        for cut in CUTS:
            counterfactual = None if kind == "mean" else (OTHER[cut],)
            templates = TEMPLATES[cut] if kind == "template" else None
            yield hg.Batch(X[cut], counterfactual=counterfactual, mask=MASK[cut], templates=templates)

    options = {"restore": True} if kind == "restore" else {"ablation": kind}
    scores = hg.sweep(hg.Experiment(toys.metric, WEIGHTS, batches=batches, **options))
    assert scores.examples == tuple("0123456")
    assert_close(scores.per_example, by_hand(x, references))


class Tensor:
    """Like PyTorch's, it is no array, but can be made into one."""

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


def test_batches_may_be_tuples_pytrees_or_a_loaders_lists_and_differ_in_length():
    short, scale = X[3:, 1:], np.float32([2, 3, 4, 5])
    wanted = np.concatenate([by_hand(X[:3], (0, 0)), by_hand(short, (0, 0)) * scale], axis=-1)
    pairs = [(X[:3], np.ones(3, np.float32)), (short, scale)]

    def two_arguments(weights, x, scale):
        return toys.metric(weights, x) * scale

    for fn, batches in (
        (two_arguments, pairs),
        (two_arguments, [list(map(Tensor, pair)) for pair in pairs]),
        (lambda weights, batch: two_arguments(weights, **batch), [{"x": x, "scale": s} for x, s in pairs]),
    ):
        experiment = hg.Experiment(fn, WEIGHTS, batches=batches)
        assert_close(hg.sweep(experiment).per_example, wanted)

    # Position -1 is the last token in both batches. Gradients and subsets of the examples work too.
    def without_last(layer, heads):
        return heads.at[:, -1, 1].set(0) if layer == 1 else heads

    at_end = [(toys.score(toys.by_hand(WEIGHTS, x, without_last)) - toys.metric(WEIGHTS, x)) * s for x, s in pairs]
    assert_close(hg.ablate(experiment, "1.1@-1").per_example[0], np.concatenate(at_end))
    pruned = hg.least_important(experiment, 1 / 6, rounds=1, holdout=[1, 5])
    assert_close(pruned.per_example[1], wanted[experiment.layout.index(pruned.heads[0])][[1, 5]])


@pytest.mark.parametrize("n_batches", [3, 30])
def test_only_a_few_batches_exist_at_a_time(n_batches):
    made, most = [], [0, 0]

    def batches():
        for index in range(n_batches):
            x = normal(index, 3, 4, 8)
            made.append(weakref.ref(x))
            gc.collect(0)
            on_device = sum(array.shape[:2] == (3, 4) for array in jax.live_arrays())
            most[:] = np.maximum(most, [sum(each() is not None for each in made), on_device - before])
            yield x

    before = sum(array.shape[:2] == (3, 4) for array in jax.live_arrays())
    scores = hg.sweep(hg.Experiment(toys.metric, WEIGHTS, batches=batches, ablation="mean"), only="1.0")
    assert len(scores.examples) == 3 * n_batches
    assert most[0] <= 3 and most[1] <= 12
    # The stream is read once to count it, once for the means, once for the sweep, and once for the digests.
    assert len(made) == 4 * n_batches


def test_a_stream_resumes_and_a_changed_one_does_not(tmp_path, monkeypatch):
    def sweep(x):
        return hg.sweep(hg.Experiment(toys.metric, WEIGHTS, batches=[x[cut] for cut in CUTS], resume=tmp_path))

    first = sweep(X)
    launches = []
    launch = PlacedChain.launch
    monkeypatch.setattr(PlacedChain, "launch", lambda *args: launches.append(1) or launch(*args))
    np.testing.assert_array_equal(sweep(X).per_example, first.per_example)
    assert not launches
    assert_close(sweep(OTHER).per_example, by_hand(OTHER, (0, 0)))


def test_a_stream_that_cannot_be_read_again_is_refused():
    with pytest.raises(ValueError, match="function that returns a new iterator"):
        hg.Experiment(toys.metric, WEIGHTS, batches=iter([X]))
    used_up, rng = iter([X]), np.random.default_rng(0)
    for batches, message in ((lambda: used_up, "start again"), (lambda: [rng.permutation(X)], "shuffling")):
        with pytest.raises(ValueError, match=message):
            hg.sweep(hg.Experiment(toys.metric, WEIGHTS, batches=batches))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": []}, "is empty"),
        ({"batches": {"x": X}}, "not dict"),
        ({"batches": [X], "mask": MASK}, r"Batch\(\.\.\., mask="),
        ({"batches": [X], "ablation": "patch"}, "in batch 0, .* needs `counterfactual`"),
        ({"batches": [X, hg.Batch(X, mask=MASK[:2])]}, "in batch 1, the mask has shape"),
        ({"batches": [X], "reference": [np.ones((7, 4, 3, 2))] * 2}, "the same for every token"),
        ({"batches": [hg.Batch(X, counterfactual=OTHER)], "ablation": "patch"}, "must be a tuple of 1 arguments"),
        ({"batches": [hg.Batch(X, positions=np.arange(7))]}, "must be a dict from names to indices"),
    ],
)
def test_what_does_not_fit_a_stream_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        hg.Experiment(toys.metric, WEIGHTS, **options)


def test_effects_of_a_stream_points_to_sweep():
    with pytest.raises(ValueError, match="use sweep"):
        hg.effects(hg.Experiment(toys.metric, WEIGHTS, batches=[X]))


def test_a_memmap_is_read_a_batch_at_a_time(tmp_path):
    x, other = normal(2, 400, 4, 8).astype(float), normal(3, 400, 4, 8).astype(float)
    for name, array in (("x", x), ("other", other)):
        np.save(tmp_path / f"{name}.npy", array)
    mapped, other_mapped = (np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in ("x", "other"))
    # The budget is smaller than either file.
    experiment = hg.Experiment(
        toys.metric,
        WEIGHTS,
        mapped,
        ablation="patch",
        counterfactual=(WEIGHTS, other_mapped),
        example_args=[1],
        memory=100_000,
    )
    scores = hg.sweep(experiment, only="0.1")
    assert not any(array.shape == x.shape for array in jax.live_arrays())
    wanted = by_hand(np.float32(x), toys.heads_by_hand(WEIGHTS, np.float32(other)))
    assert_close(scores.per_example[0, 1], wanted[0, 1])
