"""Token ids that a table holds as text."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_headgate import read_prompts

SPELLINGS = {
    "JSON": str,
    "no spaces": lambda ids: str(ids).replace(" ", ""),
    "NumPy": lambda ids: str(np.array(ids)),
    "NumPy's repr": lambda ids: repr(np.array(ids, np.int32)),
    "NumPy's integers": lambda ids: str(list(np.array(ids))),
    "PyTorch": lambda ids: f"tensor({ids}, device='cuda:0')",
}
IDS = st.lists(st.integers(0, 200_000), min_size=1, max_size=30)


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
@given(prompt=IDS, answer=IDS)
def test_a_list_in_any_spelling_is_ids_or_refused_and_never_text(spell, prompt, answer):
    [row] = read_prompts([{"prompt": spell(prompt), "answer": spell(answer)}], token_ids=True)
    assert (row.prompt, row.answers) == (tuple(prompt), (tuple(answer),))
    for record in ({"prompt": spell(prompt)}, {"prompt": "Name a tree:", "answer": spell(answer)}):
        with pytest.raises(ValueError, match="holds lists of numbers: pass `token_ids=True`"):
            read_prompts([record])


def test_a_table_of_ids_gives_the_numbers_of_its_words(tiny_model, tmp_path):
    ids = {"prompt": [5, 6, 7], "counterfactual": [8, 6, 7], "answer": [9, 10], "wrong_answer": [11]}
    words = {name: " ".join(f"w{id_}" for id_ in cell) for name, cell in ids.items()}
    pd.DataFrame([ids]).to_csv(tmp_path / "ids.csv")
    found = tiny_model().experiment(tmp_path / "ids.csv", token_ids=True, ablation="patch")
    wanted, gates = tiny_model().experiment([words], ablation="patch"), tiny_model().layout.gates(off="0.1")
    np.testing.assert_array_equal(found(gates), wanted(gates))


@pytest.mark.parametrize(
    ("column", "cell", "answers"),
    [
        ("answers_idx", "[7150, 6134, 7150]", ((7150,), (6134,))),
        ("answer_ids", "[7150, 6134]", ((7150, 6134),)),
        ("answer_ids", "7150 6134", ((7150, 6134),)),
        ("answer_ids", "[[7150, 6134], [12]]", ((7150, 6134), (12,))),
        ("answer_id", "7150.0", ((7150,),)),
        ("answer_ids", [7150.0, 6134.0], ((7150, 6134),)),
    ],
)
def test_a_list_holds_alternatives_only_in_a_column_named_as_eap_igs_are(column, cell, answers):
    records = [{"prompt": "a", column: cell}]
    assert read_prompts(records, columns={"answer": column}, token_ids=True)[0].answers == answers


@pytest.mark.parametrize(
    "cell", [["71", "61"], [71.0], "7150 6134", "7150;6134", "7150|6134", "{7150, 6134}", "[1 2 ... 9]", "7150.0"]
)
def test_numbers_under_a_name_for_ids_are_not_text_even_beside_a_stray_cell(cell):
    records = [{"text": "a", "target_ids": each} for each in (cell, cell, "n/a")]
    for columns in ({"prompt": "text", "answer": "target_ids"}, {"prompt": "target_ids"}):
        with pytest.raises(ValueError, match="pass `token_ids=True`"):
            read_prompts(records, columns=columns)


@pytest.mark.parametrize("cell", ["7,150", "7 150", "7\N{NO-BREAK SPACE}150"])
def test_an_id_with_a_thousands_separator_is_not_two_ids(cell):
    with pytest.raises(ValueError, match=r"could be one token id or two: write 7150 or \[7, 150\]"):
        read_prompts([{"prompt": "a", "answer": cell}], token_ids=True)


def test_a_list_of_numbers_can_be_text(tmp_path):
    assert read_prompts([{"prompt": "Sort [3, 1]:", "answer": "[1, 3]"}])[0].answers == ("[1, 3]",)
    alpaca = {"instruction": "Sort these.", "input": "3, 1", "output": "[1, 3]"}
    assert read_prompts([alpaca])[0].answers == ("[1, 3]",)

    cited = [{"prompt": "As shown in", "answer": "[12]"}]
    with pytest.raises(ValueError, match='"answer_as_text": "answer"'):
        read_prompts(cited)
    assert read_prompts(cited, columns={"answer_as_text": "answer"})[0].answers == ("[12]",)
    (tmp_path / "lists.txt").write_text("[1, 2]\n[3, 4]\n")
    rows = read_prompts(tmp_path / "lists.txt", columns={"prompt_as_text": "prompt"})
    assert [row.prompt for row in rows] == ["[1, 2]", "[3, 4]"]


def test_an_array_whose_dtype_is_on_a_line_of_its_own_is_read():
    [row] = read_prompts([{"prompt": "[1, 2]", "answer": "array([   3, 10000],\n      dtype=int32)"}], token_ids=True)
    assert row.answers == ((3, 10000),)
