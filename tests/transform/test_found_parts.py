"""Parts, edges, attention and named positions of a function with no marks, against the loop in `blocks.py`."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from transform import blocks, spellings
from transform.toys import assert_close, normal

import jax_headgate as hg
from jax_headgate._parts import Part, Point
from jax_headgate._parts import part as parts_table

MODEL = blocks.Model(
    *(0, (3, 6, 4, 2, 4), "pre", spellings.in_a_scan, spellings.whole, spellings.at_once, blocks.repeated),
    *(blocks.by_halves, spellings.project_merged, blocks.gated_mlp, True, True, False),
)
WEIGHTS, X, OTHER = MODEL.arguments()
BASELINE, SEEN = MODEL.plainly(WEIGHTS, X)
W = {name: 0.4 * normal(seed, 8, 8) for seed, name in enumerate(["q", "k", "v", "o", "up", "down"])}
Y = normal(9, 3, 5, 8)


def effect(gates, references=None, model=MODEL):
    return model.plainly(WEIGHTS, X, gates, references)[0] - model.plainly(WEIGHTS, X)[0]


def by_name(scores):
    return {scores.name(*index): scores.per_example[index] for index in scores.entries()}


def attend(x, source=None, kernel=jax.nn.dot_product_attention, hook=lambda part, array: array, **options):
    source = x if source is None else source
    q, k, v = (
        hook(part, each @ W[part]).reshape(*each.shape[:2], 2, 4) for part, each in zip("qkv", (x, source, source))
    )
    return hook("head", kernel(q, k, v, **options).reshape(x.shape)) @ W["o"]


def mlp(x):
    return jnp.tanh(x @ W["up"]) @ W["down"]


def test_a_mean_is_that_of_vectors_before_their_rotation():
    means = {name: value.mean((0, 1)) for name, value in SEEN.items()}
    found = by_name(
        hg.sweep(hg.Experiment(MODEL, WEIGHTS, X, parts="k", ablation="mean", example_args=[1]), only="k.1.*")
    )
    assert list(found) == ["k.1.0", "k.1.1", "k.1.2", "k.1.3"]
    for name, effects in found.items():
        assert_close(effects, effect({name: 0.0}, means), 1e-4)


def test_paths_and_single_edges_of_a_model_with_no_mlp_are_right_and_stored(tmp_path):
    model = replace(MODEL, mlp=blocks.no_mlp)
    experiment = hg.Experiment(model, WEIGHTS, X, ablation="mean")
    means = {name: value.mean((0, 1)) for name, value in model.plainly(WEIGHTS, X)[1].items()}
    found = by_name(hg.paths(experiment, "k.1.1,v.1.3"))
    assert list(found) == ["embed", "0.0", "0.1", "0.2", "0.3"]
    for sender, effects in found.items():
        assert_close(effects, effect({f"{sender}->k.1.1": 0.0, f"{sender}->v.1.3": 0.0}, means, model), 1e-4)

    scores = hg.sweep(hg.Experiment(model, WEIGHTS, X, parts="edge"), only="0.1->*")
    hg.save_run(scores, tmp_path / "run")
    stored = hg.load_run(tmp_path / "run")
    assert stored.layout.size == 12 + 12 * 5 + 9
    assert '"format_version": 3' in (tmp_path / "run/run.json").read_text()
    for name, effects in by_name(stored).items():
        assert_close(effects, effect({name: 0.0}, None, model), 1e-4)


@pytest.mark.parametrize("is_causal", [True, False])
def test_skipping_tokens_leaves_edges_as_they_are(is_causal):
    """Calling an experiment skips nothing, and `test_random_parts.py` holds that to the loop."""

    def metric(x):
        for _ in range(2):
            x = x + attend(blocks.norm(x), is_causal=is_causal)
            x = x + mlp(blocks.norm(x))
        return x[:, -1, 0]

    other = np.concatenate([Y[:, :3], normal(10, 3, 2, 8)], 1)
    experiment = hg.Experiment(metric, Y, ablation="patch", counterfactual=(other,), parts="edge")
    names = ["embed->k.0.1", "0.0->mlp.0", "mlp.0->v.1.0", "1.1->out"]
    gates = np.stack([np.ones(experiment.layout.shape), *(experiment.layout.gates(off=name) for name in names)])
    baseline, *ablated = jax.jit(jax.vmap(experiment))(gates)
    wanted = np.array(ablated) - np.asarray(baseline)
    assert np.abs(wanted).max(1).min() > 1e-3
    assert experiment._source._first_changed(3) == (3 if is_causal else 0)
    assert_close(hg.sweep(experiment, only=names).per_example, wanted)
    if is_causal:
        assert_close(hg.effects(experiment, only=names), wanted)


def test_attention_named_positions_and_labels(tmp_path):
    mask, named = np.arange(6)[None] >= np.array([0, 2, 1])[:, None], np.array([1, 4, -1])
    tokens = [[f"<{letter}{i}>" for i in range(6)] for letter in "abc"]
    experiment = hg.Experiment(MODEL, WEIGHTS, X, mask=mask, positions={"S": named}, tokens=tokens, example_args=[1])
    patterns = hg.attention(experiment, "0.1,1.3")
    for name, weights in patterns.items():
        assert_close(weights, SEEN[f"pattern.{name}"] * mask[..., None])
    assert patterns.tokens[1] == ["", "", "<b2>", "<b3>", "<b4>", "<b5>"]
    assert f"to '<a{SEEN['pattern.0.1'][0, -1].argmax()}>'" in repr(patterns).splitlines()[2].split(",")[0]

    scores = hg.sweep(experiment, only="1.3@S")
    assert_close(scores.per_example[0], effect({"1.3": 1.0 - (np.arange(6)[None] == named[:, None] % 6)}), 1e-4)
    hg.save_run(scores, tmp_path / "run", experiment=experiment)
    [(query, strongest, *_)] = hg.load_run(tmp_path / "run").details["attention"]["1.3@S"]["1"]
    key = 2 + SEEN["pattern.1.3"][1, 4, 2:].argmax()
    assert (query, strongest[:2]) == ([2, "<b4>"], [key - 2, f"<b{key}>"])
    page = (tmp_path / "run/report.html").read_text()
    assert "b4" in page and "<b4>" not in page


def test_named_positions_travel_with_batches():
    named = np.array([1, 4, 0])
    batches = [hg.Batch(X[part], positions={"S": named[part]}) for part in (slice(0, 2), slice(2, 3))]
    scores = hg.sweep(hg.Experiment(MODEL, WEIGHTS, batches=batches, parts="mlp"), only="mlp.0@S")
    assert_close(scores.per_example[0], effect({"mlp.0": 1.0 - (np.arange(6)[None] == named[:, None])}), 1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positions": {"S": [0, 1]}}, "one for each of 3 examples"),
        ({"positions": {"S": 5}}, "from -5 to 4"),
        ({"positions": {"3": 1}}, "cannot name a position"),
        ({"positions": {"S": -1}, "mask": np.tile(np.arange(5) < 4, (3, 1))}, "on padding in example 0"),
        ({"tokens": ["a b c d e"] * 3}, "a list for each example"),
        ({"tokens": [list("abcd")] * 3}, "3 rows of 5 labels"),
    ],
)
def test_labels_that_do_not_fit_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        hg.sweep(hg.Experiment(lambda x: attend(x)[:, -1, 0], Y, **options), only="0.0@S")


def test_a_mark_stands_in_for_the_one_layer_that_hides_a_part():
    def model(x, scales=(1.0, 1.0), mark=lambda x, part: x):
        x = x + attend(x)
        x = x + scales[0] * mlp(x)
        x = x + attend(x)
        return x + scales[1] * mark(jnp.tanh(x @ W["up"]), part="mlp")

    with pytest.raises(ValueError, match=r'cannot find mlp in layer 1.*not two products.*mark\(x, part="mlp"\)'):
        hg.gated(model, parts="mlp")(np.ones((2, 1)), Y)
    assert "mlp" not in {row.part for row in hg.find_parts(model, Y).layers}
    marked = hg.with_parts(lambda x: model(x, mark=hg.mark), "mlp")
    assert hg.find_heads(marked, Y).names == ["mlp.0", "mlp.1"]
    assert_close(hg.gated(marked)(np.array([[0.3], [0.6]]), Y), model(Y, (0.3, 0.6)))


def test_the_pattern_of_a_kernel_is_computed_again_from_its_marked_values():
    def kernel(q, k, v):
        kind = jax.ShapeDtypeStruct(q.shape, q.dtype)
        return jax.pure_callback(jax.nn.dot_product_attention, kind, q, k, v, vmap_method="sequential")

    def marking(*parts):
        def hook(part, x):
            return hg.mark(x, 2, part=part) if part in parts else x

        return lambda x: attend(x, kernel=kernel, hook=hook)[:, -1, 0]

    with pytest.raises(ValueError, match='mark its values with `part="v"`'):
        hg.attention(hg.Experiment(marking("head"), Y))
    q, k = ((Y @ W[part])[..., 4:] for part in "qk")
    assert_close(hg.attention(hg.Experiment(marking("head", "v"), Y))["0.1"], jax.nn.softmax(q @ k.swapaxes(1, 2) / 2))


def test_an_output_gate_is_no_part_of_the_pattern_and_leaves_no_edges():
    def model(x):
        return x + attend(x, hook=lambda part, each: each * jax.nn.sigmoid(x @ W["up"]) if part == "head" else each)

    q, k = ((Y @ W[part])[..., :4] for part in "qk")
    [pattern] = hg.record_heads(hg.with_parts(model, "pattern"), Y)
    assert_close(pattern[:, :, 0], jax.nn.softmax(q @ k.swapaxes(1, 2) / 2))
    with pytest.raises(ValueError, match=r"no edges: what reads the stream at .*test_found_parts"):
        hg.find_heads(hg.with_parts(model, "edge"), Y)


def test_cross_attention_has_keys_over_its_own_tokens():
    source = normal(11, 3, 5, 8)

    def metric(x, source):
        return (x + attend(x, source @ W["up"]))[:, -1, 0]

    [keys] = hg.record_heads(hg.with_parts(metric, "k"), Y, source[:, :4])
    assert_close(keys, (source[:, :4] @ W["up"] @ W["k"]).reshape(3, 4, 2, 4))
    with pytest.raises(ValueError, match=r"k\.0 is of cross-attention.*a list of 2 masks"):
        hg.Experiment(metric, Y, source, parts="k,head", mask=np.ones((3, 5), bool))
    hg.Experiment(metric, Y, source, parts="k,head", mask=[None, np.ones((3, 5), bool)])


def test_the_keys_of_cross_attention_are_never_recorded_under_the_mask_of_its_queries():
    source = normal(11, 3, 5, 8)
    of_source, of_target = np.arange(5) < np.array([[[5], [4], [3]], [[2], [5], [5]]])

    def metric(x, source):
        return (x + attend(x, source @ W["up"]))[:, 0, 0]

    without_keys = hg.Experiment(metric, Y, source, mask=[of_target])
    with pytest.raises(ValueError, match=r'v\.0 is of cross-attention.*"v" among its `parts=`'):
        hg.record(without_keys, "v.0.0")

    # The mask of the keys serves the values too. Examples end together, so the last has two positions of NaN first.
    expected = (source @ W["up"] @ W["v"])[2, :3, :4]
    for parts in ("v,head", "k,head"):
        experiment = hg.Experiment(metric, Y, source, parts=parts, mask=[of_source, of_target])
        values = hg.record(experiment, "v.0.0")["v.0.0"]
        assert np.isnan(values[2, :2]).all()
        assert_close(values[2, 2:], expected)


def test_a_mask_by_stack_is_refused_for_the_keys_of_marked_cross_attention():
    def metric(x, source):
        heads = jax.nn.dot_product_attention(*(each.reshape(3, 5, 2, 4) for each in (x, source, source @ W["v"])))
        return (x + hg.mark(heads.reshape(x.shape), 2, stack="cross") @ W["o"])[:, 0, 0]

    with pytest.raises(ValueError, match=r"is of cross-attention.*a list of 2 masks"):
        hg.Experiment(metric, Y, normal(11, 3, 5, 8), parts="v,head", mask={"cross": np.tri(3, 5, dtype=bool)})


def with_a_cache(x):
    def kernel(q, k, v):
        return jax.nn.dot_product_attention(q, *(jnp.concatenate([Y.reshape(q.shape), each], 1) for each in (k, v)))

    return x + attend(x, kernel=kernel)


def with_two_mlps(x):
    x = x + attend(x)
    x = x + mlp(x)
    return x + mlp(x)


def mixing_tokens(x):
    x = x + attend(x)
    return x + (jnp.tanh(x.swapaxes(1, 2) @ W["up"][:5]) @ W["down"][:, :5]).swapaxes(1, 2)


def with_keys_as_queries(x):
    return x + attend(x, kernel=lambda q, k, v: jax.nn.dot_product_attention(q, q, v))


def with_an_early_exit(x):
    first = x + attend(x)
    return jnp.concatenate([first + attend(first), jnp.tanh(first)])


def with_a_norm_after_attention(x):
    return x + blocks.norm(attend(x))


def repeating_a_layer(x):
    return jax.lax.fori_loop(0, 2, lambda _, x: x + attend(x), x)


@pytest.mark.parametrize(
    ("model", "part", "message"),
    [
        (with_a_cache, "k", "as in a cache"),
        (with_a_cache, "pattern", "as in a cache"),
        (with_two_mlps, "mlp", "a further branch"),
        (mixing_tokens, "mlp", "may mix tokens"),
        (with_keys_as_queries, "k", "no one array holds just its keys"),
        (attend, "resid", "not added to an array that it reads"),
        (with_an_early_exit, "edge", r"what reads the stream at .*test_found_parts.py:\d+ is no query"),
        (with_a_norm_after_attention, "edge", r"the heads go through `\w+` at .*blocks.py:\d+"),
        (repeating_a_layer, "resid", "only heads are found"),
    ],
)
def test_what_is_not_plain_is_refused(model, part, message):
    with pytest.raises(ValueError, match=message):
        hg.find_heads(hg.with_parts(model, part), Y)


def test_parts_at_the_other_points_of_a_block_are_found_too(monkeypatch):
    monkeypatch.setitem(parts_table._TABLE, "unit", Part("unit", Point.MLP_HIDDEN, "", unit="unit"))
    monkeypatch.setitem(parts_table._TABLE, "added", Part("added", Point.ATTENTION_OUTPUT, "", unit=None))

    def model(x, scale=1.0, by_unit=1.0):
        x = x + scale * attend(x)
        return x + (jnp.tanh(x @ W["up"]) * by_unit) @ W["down"]

    by_unit = np.linspace(0, 1, 8, dtype=np.float32)
    found = hg.gated(lambda x: model(x), parts="added,unit")([np.array([0.5]), by_unit], Y)
    assert_close(found, model(Y, 0.5, by_unit[None, None]))


def test_a_loaded_model_takes_parts_as_a_function_does(tiny_model):
    model, tokens = tiny_model(), np.array([[5, 6, 7]])
    gates = model.with_parts("mlp").layout.gates(off="mlp.1")
    assert_close(hg.gated(model, parts="mlp")(gates, tokens), hg.gated(model.with_parts("mlp"))(gates, tokens))


def test_one_image_has_attention_between_its_patches():
    image = normal(12, 1, 2, 3, 8)

    def metric(image):
        return attend((image @ W["up"]).reshape(1, 6, 8))[:, 0, 0]

    q, k = ((image.reshape(1, 6, 8) @ W["up"] @ W[part])[..., :4] for part in "qk")
    assert_close(hg.attention(hg.Experiment(metric, image))["0.0"], jax.nn.softmax(q @ k.swapaxes(1, 2) / 2))
    assert_close(hg.gated(metric, parts="pattern")(np.full((1, 2), 0.5), image), metric(image) / 2)


def test_one_head_that_is_cut_from_a_fused_projection_is_found():
    model = replace(MODEL, sizes=(1, 6, 1, 1, 4), sharing=blocks.grouped, fuses_inputs=True)
    assert hg.find_heads(model, *model.arguments()[:2]).names == ["0.0", "1.0"]
