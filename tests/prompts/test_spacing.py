import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

from jax_headgate._prompts import join


@pytest.mark.parametrize("prompt", ["gave it to", "gave it to ", "gave it to  ", "gave it to\xa0"])
@pytest.mark.parametrize("answer", ["Mary", " Mary", "  Mary", "Mary ", "\xa0Mary"])
def test_every_way_to_space_a_word_gives_one_result(prompt, answer):
    assert join(prompt, answer) == ("gave it to", " Mary")


@pytest.mark.parametrize(
    "text",
    [
        "the year 17|33",
        "pi is 3.|14",
        "the end|.",
        "Mary|'s",
        "中国的首都是|北京",
        "彼の名前は|Mary",
        "ประเทศ|ไทย",
        "Answer:\n|Paris",
        "a line|\n",
        'He said "|Hello',
        "print(|x",
        "It costs $|5",
        "well-|known",
        "The end.|<|endoftext|>",
        "|A whole sentence.",
        "2+2=4, 3+3=|6",
        "2+2|=",
        "x = -|5",
        "The rent is $1,|000",
        "It is $12,|500",
        "1,2,|3",
        "We meet at 10:|30",
        "the 4|th",
        'He said "hi|"',
        "well|-known",
        "50|%",
    ],
)
def test_no_space_is_added_where_prose_has_none(text):
    prompt, answer = text.split("|", 1)
    assert join(prompt, answer) == (prompt, answer)


@pytest.mark.parametrize(
    "text",
    [
        "in|1733",
        "1, 2,|3",
        "17|cats",
        "It costs|$5",
        'He said "hi"|and',
        "2 + 2 =|4",
        "2 + 2|=",
        "2 - 7 =|-5",
        "The right choice is|(B)",
        "the list:|[1, 2]",
        'She shouted|"Stop',
        '"Go," she said, and then|"Stop',
        "Il dit|«non",
        "On May 5,|1999",
        "100, 200,|300",
        "1: 5\n2:|30",
        "수도는|서울",
        "Столица|Киев",
    ],
)
def test_a_space_is_added_where_prose_has_one(text):
    prompt, answer = text.split("|")
    assert join(prompt, answer) == (prompt, f" {answer}")


def test_a_written_space_is_kept():
    assert join("17 ", "33") == join("17", " 33") == ("17", " 33")
    assert join("def f():\n    ", "return") == ("def f():\n", "    return")
    assert join("", " As written ") == ("", " As written ")


TEXT = st.text("ab 1.,(\n猫", max_size=6)


@given(TEXT, TEXT, TEXT)
def test_only_spaces_change_and_the_prompt_never_depends_on_the_answer(prompt, answer, other):
    try:
        joined = join(prompt, answer)
    except ValueError:
        reject()
    assert joined[0] == join(prompt, f" {other}")[0]
    assert "".join(joined).replace(" ", "") == (prompt + answer).replace(" ", "")
    assert join(*joined) == joined


@pytest.mark.parametrize(
    "text",
    [
        "print|(",
        "f(x) + g|(y)",
        "It was|-5",
        "O|'Brien",
        "write to ann|@home",
        "On day 5,|300",
        "It is 3,|14",
        "Question 1:|30",
        "I code in C++|and",
        "so x|=",
        'It is 12|"',
    ],
)
def test_where_either_reads_well_the_file_must_say(text):
    prompt, answer = text.split("|")
    with pytest.raises(ValueError, match=r"cannot tell whether a space.*write it before the answer.*verbatim"):
        join(prompt, answer)
    assert join(prompt, f" {answer}") == (prompt, f" {answer}")
