"""The pytree structures of loaded models, and of their experiments, go by what they hold."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
import tiny_images

import jax_headgate as hg

ROWS = tiny.rows("causal")[:2]
structure = jax.tree.structure


def logit_of(token):
    return lambda logits, _: logits[token]


@pytest.mark.parametrize(
    "options",
    [dict, lambda: {"ablation": "patch", "parts": "edge"}, lambda: {"metric": logit_of(4)}, lambda: {"metric": None}],
)
def test_two_loads_and_their_experiments_have_one_structure(checkpoint, options):
    models = hg.load_model(checkpoint("gpt2")), hg.load_model(f"{checkpoint('gpt2')}/.")
    for pair in (models, [model.experiment(ROWS, **options()) for model in models]):
        assert len({structure(each) for each in pair}) == 1


def test_experiments_of_two_loads_stack_and_share_a_program(checkpoint):
    first, second = (hg.load_model(checkpoint("gpt2")) for _ in range(2))
    experiments = [model.experiment(ROWS) for model in (first, jax.tree.map(lambda weight: 0.9 * weight, second))]
    traces = []

    @jax.jit
    def run(experiment):
        traces.append(None)
        return experiment()

    each = np.stack(list(map(run, experiments)))
    assert len(traces) == 1 and not np.allclose(*each)
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *experiments)
    np.testing.assert_allclose(jax.vmap(run)(stacked), each, atol=1e-4)


def test_another_config_tokenizer_or_template_gives_another_structure(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("gpt2"), tmp_path / "copy")
    config, tokenizer = ((folder / name).read_text() for name in ("config.json", "tokenizer.json"))
    models = [hg.load_model(folder)]
    for name, text in {
        "config.json": json.dumps(json.loads(config) | {"eos_token_id": 7}),
        "tokenizer.json": tokenizer.replace('"w23"', '"other"'),
        "chat_template.jinja": "{{ messages[0].content }}",
    }.items():
        (folder / name).write_text(text)
        models.append(hg.load_model(folder))
    assert len(set(map(structure, models))) == 4


def test_a_compiled_edit_of_a_model_keeps_its_own_preprocessor(tmp_path):
    config, shapes, preprocessor = map(tiny_images.stored("vit").get, ("config", "shapes", "preprocessor"))
    [picture] = tiny_images.draw(tmp_path, tiny_images.SIZES[:1])
    edit = jax.jit(lambda model: model)
    prepared = []
    for deviation in (0.5, 0.25):
        settings = preprocessor | {"do_normalize": True, "image_std": [deviation] * 3}
        model = hg.load_model(tiny_images.write(tmp_path / str(deviation), config, shapes, settings))
        prepared.append(edit(model).prepare(picture))
    np.testing.assert_allclose(prepared[1], 2 * prepared[0], atol=1e-6)


def test_another_question_gives_another_structure(tiny_model):
    model = tiny_model()
    experiments = [model.experiment(rows) for rows in (ROWS, ROWS[::-1], [row | {"answer": [5]} for row in ROWS])]
    for metric in (None, "kl", logit_of(4), logit_of(5), logit_of(np.array(6)), logit_of(np.array(7))):
        experiments.append(model.experiment(ROWS, metric=metric))
    for options in ({"ablation": "patch"}, {"restore": True}, {"parts": "mlp"}, {"bos": True}):
        experiments.append(model.experiment(ROWS, **options))
    structures = list(map(structure, experiments))
    assert [structures.count(each) for each in structures] == [1] * len(structures)
