"""Real tokenizers, with ids as `transformers` gives them."""

import json
import re
import shutil

import pytest
import tiny
import tokenizer_cases

from jax_headgate import load_model, read_prompts
from jax_headgate._checkpoints.tokenizer import Tokenizer
from jax_headgate._networks.description import ModelDescription
from jax_headgate._prompts.preparation import make_study
from jax_headgate._prompts.request import Question, ReadOptions, Request


def samples(name, rows, **options):
    try:
        description = ModelDescription(name)
    except ConnectionError as error:
        pytest.skip(f"offline: {error}")
    options = {"bos": False, "verbatim": False, **options}
    return make_study(description, Request.read(read_prompts(rows), Question.checked(**options), ReadOptions())).samples


@pytest.mark.hub
def test_the_space_before_an_answer_can_be_written_three_ways():
    rows = [{"prompt": p, "answer": a} for p, a in (("to", "Mary"), ("to", " Mary"), ("to ", "Mary"))]
    assert {(s.prompt.tokens, s.answers) for s in samples("openai-community/gpt2", rows)} == {((1462,), ((5335,),))}
    assert samples("openai-community/gpt2", rows, verbatim=True)[0].answers == ((24119,),)


@pytest.mark.hub
def test_an_answer_that_would_merge_with_its_prompt_is_kept_apart():
    (sample,) = samples("openai-community/gpt2", [{"prompt": "in 19", "answer": "99"}], bos=True)
    assert (sample.prompt.tokens, sample.answers) == ((50256, 259, 678), ((2079,),))


@pytest.mark.hub
def test_a_sentence_pair_from_a_checkpoint_with_only_a_vocabulary_file():
    rows = [{"prompt": "Héllo", "pair": "Good.", "answer": "positive"}]
    (sample,) = samples("distilbert/distilbert-base-uncased-finetuned-sst-2-english", rows)
    assert (sample.prompt.tokens, sample.answers) == ((101, 7592, 102, 2204, 1012, 102), ((1,),))


@pytest.mark.hub
def test_sentence_pairs_get_segments():
    (sample,) = samples("google-bert/bert-base-uncased", [{"prompt": "a", "pair": "[MASK]", "answer": "Good"}])
    assert (sample.prompt.segments, sample.asked_at, sample.answers) == ((0, 0, 0, 1, 1), 3, ((2204,),))


def test_saved_truncation_is_ignored_and_word_start_markers_are_not_invented(tmp_path):
    vocabulary = ["<unk>", "▁", "1", "7", "3", "\n", "▁1", "▁17", "▁173", "▁3"]
    marker = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    merges = [["▁", "1"], ["▁1", "7"], ["▁17", "3"], ["▁", "3"]]
    description = {
        "version": "1.0",
        "added_tokens": [],
        "truncation": {"direction": "Right", "max_length": 1, "strategy": "LongestFirst", "stride": 0},
        "pre_tokenizer": marker,
        "decoder": marker,
        "model": {"type": "BPE", "vocab": {w: i for i, w in enumerate(vocabulary)}, "merges": merges},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    tokenizer = Tokenizer(tmp_path, {"model_type": "bert"})
    assert tokenizer.encode("17 3")[0] == (7, 9)
    assert (tokenizer.continuation("17", " 3"), tokenizer.continuation("17", "3")) == ((9,), (4,))


def load(folder):
    return Tokenizer(folder, json.loads((folder / "config.json").read_text()))


@pytest.mark.hub
@pytest.mark.parametrize("name", tokenizer_cases.CASES)
def test_ids_are_those_of_transformers(tmp_path, name):
    tokenizer = load(tokenizer_cases.write(name, tmp_path))
    wanted = json.loads((tiny.DATA / "tokens.json").read_text())[name]
    assert [list(tokenizer.encode(text)[0]) for text in tokenizer_cases.TEXTS] == wanted["ids"]
    if "bert" in name:
        assert list(map(list, tokenizer.encode(*tokenizer_cases.PAIR))) == wanted["pair"]


def test_the_echo_shows_where_words_start(tmp_path):
    tokenizer = load(tokenizer_cases.write("llama", tmp_path))
    assert list(map(tokenizer.spell, tokenizer.encode("the x")[0])) == ["<s>", "▁the", "▁", "x"]


def test_tokens_that_hold_some_of_a_characters_bytes_are_spelt_by_that_character(tmp_path):
    tokenizer = load(tokenizer_cases.write("llama", tmp_path))
    # This tokenizer has a token for each of the three bytes of these characters.
    ids = tokenizer.bare("the猫狗")
    assert tokenizer.spell_each(ids) == ["▁the", "猫(1/3)", "猫(2/3)", "猫(3/3)", "狗(1/3)", "狗(2/3)", "狗(3/3)"]
    assert tokenizer.spell_each(ids[3:]) == ["\ufffd", "狗(1/3)", "狗(2/3)", "狗(3/3)"]


@pytest.mark.hub
def test_chinese_text_has_no_broken_token_in_gpt2():
    try:
        description = ModelDescription("openai-community/gpt2")
    except ConnectionError as error:
        pytest.skip(f"offline: {error}")
    text = "小明和小红去了商店, 小红把钥匙给了 Ann 😀"
    ids = description.tokenizer.bare(text)
    spelt = description.spell(ids)
    firsts = [re.sub(r"\(1/\d+\)$", "", token) for token in spelt if not re.search(r"\((?!1/)\d+/\d+\)$", token)]
    assert len(spelt) == len(ids) > len(text) and "".join(firsts) == text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenizer_class": "CodeLlamaTokenizer"}, "CodeLlamaTokenizer is not implemented"),
        ({"split_special_tokens": True}, "split_special_tokens"),
        ({"added_tokens_decoder": {"9999": {"content": "<far>"}}}, "'<far>' cannot have the id 9999"),
    ],
)
def test_what_cannot_be_matched_is_refused(tmp_path, settings, message):
    (tokenizer_cases.write("llama", tmp_path) / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_a_folder_that_was_deleted_after_loading_is_named_as_the_cause(tmp_path):
    stored = tiny.stored("gpt2")
    folder = tiny.write(tmp_path / "model", stored["config"], stored["shapes"])
    model = load_model(folder)
    shutil.rmtree(folder)
    with pytest.raises(ValueError, match=r"no longer exists; .* keep the folder until then"):
        model.experiment([{"prompt": "a b", "answer": "c"}])
