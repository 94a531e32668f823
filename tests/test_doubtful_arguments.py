"""An argument that may not mean what it does gets a warning, and one that can mean nothing gets a clear error."""

import numpy as np
import pytest

import jax_headgate as hg

X = np.ones((3, 5, 4), np.float32)


def metric(x):
    return hg.mark(x, n_heads=2).sum(axis=(1, 2))


def gates_of_queries():
    return hg.Layout((hg.Layer("attn", 0, (0, 1), 2, part="q"),)).gates(off="q.0.1")


def test_an_experiment_points_out_gates_that_were_made_for_other_parts():
    experiment, gates = hg.Experiment(metric, X), gates_of_queries()
    with pytest.warns(UserWarning, match="made for the parts q, but here they act on head"):
        assert experiment(gates).tolist() == [10, 10, 10]
    assert experiment(np.array(gates)).tolist() == experiment(experiment.layout.gates(off="0.1")).tolist() == [10] * 3
    assert any(
        "made for the parts q" in warning for warning in hg.ablate(experiment, gates=gates).details.get("warnings", ())
    )
    assert not any(
        "made for" in warning for warning in hg.ablate(experiment, gates=np.array(gates)).details.get("warnings", ())
    )


def test_a_gated_function_points_out_gates_that_were_made_for_other_parts():
    with pytest.warns(UserWarning, match="made for the parts q, but here they act on head") as caught:
        assert hg.gated(metric)(gates_of_queries(), X).tolist() == [10, 10, 10]
    assert caught[0].filename == __file__
    assert hg.gated(metric)(hg.find_heads(metric, X).gates(off="0.1"), X).tolist() == [10, 10, 10]


@pytest.mark.parametrize(("argument", "expected"), [("off", [[1, 0]]), ("keep", [[0, 1]])])
def test_gates_from_a_dict_say_that_its_values_are_not_read(argument, expected):
    with pytest.warns(UserWarning, match="does not read the values of a dict"):
        assert hg.find_heads(metric, X).gates(**{argument: {"0.1": 0.5}}).tolist() == expected


def test_pruning_a_dict_says_that_its_values_are_not_read(checkpoint, tmp_path):
    with pytest.warns(UserWarning, match="does not read its values.*`scales=`"):
        folder = hg.prune(checkpoint("gpt2"), {"0.1": 0.5}, tmp_path / "smaller")
    assert hg.load_model(folder).layout.layers[0].heads == (0, 2, 3)


def test_memory_and_devices_may_be_numpy_integers():
    experiment = hg.Experiment(metric, X, memory=np.int64(2**30), devices=np.int64(1))
    assert hg.sweep(experiment).effect.tolist() == [[-10, -10]]


def test_a_budget_that_looks_like_a_share_gives_the_default():
    with pytest.warns(UserWarning, match="not a share") as caught:
        assert hg.sweep(hg.Experiment(metric, X, memory=0.5)).effect.tolist() == [[-10, -10]]
    assert caught[0].filename == __file__


@pytest.mark.parametrize("memory", [0, float("inf")])
def test_a_budget_that_is_no_number_of_bytes_is_refused(memory):
    with pytest.raises(ValueError, match="positive number of bytes"):
        hg.Experiment(metric, X, memory=memory)


def test_one_edge_cannot_be_named_by_a_pattern_of_several(tiny_model):
    layout = tiny_model().experiment([{"prompt": "w5", "answer": "w6"}], parts="edge").layout
    with pytest.raises(ValueError, match="stands for several edges"):
        layout.index("embed->q.0.*")


def test_a_decoders_tokens_need_a_batch_axis(tiny_model):
    with pytest.raises(ValueError, match=r"decoder_tokens must be \(batch, time\)"):
        tiny_model("t5")([[5, 6]], decoder_tokens=[0, 1])
