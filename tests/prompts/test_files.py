import csv
import io
import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_headgate._prompts import Row, read_prompts

CLEAN = 'prompt,answer,wrong_answer\n"Ann, Bob\'s friend, said ""hi"" to", São Paulo,NA\nAgent,007,null\n'
RECORDS = [
    {"prompt": 'Ann, Bob\'s friend, said "hi" to', "answer": " São Paulo", "wrong_answer": "NA"},
    {"prompt": "Agent", "answer": "007", "wrong_answer": "null"},
]
EXPECTED = [
    Row(number=1, prompt='Ann, Bob\'s friend, said "hi" to', answers=(" São Paulo",), wrong_answers=("NA",)),
    Row(number=2, prompt="Agent", answers=("007",), wrong_answers=("null",)),
]
FRAME = pd.DataFrame(RECORDS)
BODY = CLEAN.split("\n", 1)[1]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")

    def read(data, name="p.csv", **options):
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return read_prompts(folder / name, **options)

    return read


TABLES = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "Excel's Unicode text": FRAME.to_csv(index=False, sep="\t", lineterminator="\r\n").encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": FRAME.to_csv(index=False, sep=";"),
    "sep line": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "all quoted": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "index column": FRAME.to_csv(),
    "named index column": "Unnamed: 0" + FRAME.to_csv(sep="\t"),
    "header case and spacing": " Prompt , ANSWER , Wrong Answer \n" + BODY,
    "header hyphens": "prompt,answer,Wrong-Answer\n" + BODY,
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,\n\n  \n"),
    "title": "My prompts; v2,,\n,,\n" + CLEAN,
    "title with commas": "Names, places, and more\n" + CLEAN,
    "title that is a column name": "Prompts\n" + CLEAN,
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
}


@pytest.mark.parametrize("form", TABLES)
def test_a_table_as_people_save_it_gives_the_clean_result(read, form):
    assert read(TABLES[form]) == EXPECTED


JSONS = {orient: FRAME.to_json(orient=orient) for orient in ("records", "columns", "index", "split", "table")}
JSONS |= {
    "lines": FRAME.to_json(orient="records", lines=True),
    "lines from Windows": "\r\n\r\n".join(map(json.dumps, RECORDS)).encode("utf-8-sig"),
    "UTF-16": json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-16"),
    "under a key": json.dumps({"name": "mine", "examples": RECORDS}),
    "lists": json.dumps(FRAME.to_dict("list")),
}


@pytest.mark.parametrize("form", JSONS)
def test_json_as_people_save_it_gives_the_clean_result(read, form):
    assert read(JSONS[form], "p.JSON") == read(JSONS[form], "p.txt") == EXPECTED


def test_json_numbers_keep_their_spelling(read):
    rows = read('{"prompt": "a", "answer": 1.50}\n{"prompt": "b", "answer": 0}', "p.jsonl")
    assert [row.answers for row in rows] == [("1.50",), ("0",)]


def test_one_column_keeps_its_commas(read):
    assert [row.prompt for row in read('prompt\nWell, well; well\n"a, b"\n')] == ["Well, well; well", "a, b"]


def test_a_line_break_in_a_cell_does_not_depend_on_the_platform(read):
    assert read('prompt,answer\r\n"Q: 1\r\nA:",x\r\n')[0].prompt == "Q: 1\nA:"


def test_padding_after_delimiters_is_not_text(read):
    [row] = read('prompt, counterfactual, answer\nthe year 17, "well, 18", 33\n')
    assert (row.counterfactual, row.answers) == ("well, 18", ("33",))
    first, second = read('prompt, counterfactual, answer\na,"b", x\nc, d, y\n')
    assert (first.answers, second.counterfactual) == ((" x",), "d")
    assert read("prompt,answer\nthe year 17, 33\n")[0].answers == (" 33",)


REFUSED = {
    "Windows code page": ("p.csv", CLEAN.encode("cp1252"), "line 2 is not UTF-8.*CSV UTF-8"),
    "workbook": ("p.xlsx", b"PK\3\4", "not an .xlsx workbook"),
    "empty": ("p.csv", "\n", "empty"),
    "header only": ("p.csv", "prompt,answer\n", "no prompts"),
    "other names": ("p.csv", "text,label\na,b\n", "no 'prompt' column among 'text', 'label'.*columns="),
    "no header": ("p.csv", "tidy,neat\ndirty,clean\nbig,small\n", "line 2 looks like the header"),
    "unquoted comma": ("p.csv", "prompt,answer\na,b\nwell, then,c\n", "row 2: more cells.*quote"),
    "open quote": ("p.csv", 'prompt,answer\na,b\n"c,d\ne,f\n', r"row 2 \(line 3\): a quote is not closed"),
    "space then quote": ("p.csv", 'prompt,answer\na, "b"\n', "row 1: a space comes before an opening quote"),
    "two files joined": ("p.csv", CLEAN + CLEAN, "row 3: it repeats the header"),
    "column twice": ("p.csv", "prompt,answer,answer\na,b,c\n", "two columns are named 'answer'"),
    "list as text": (
        "p.csv",
        "prompt,answer\na,\"[' b', ' c']\"\n",
        "row 1: answer is a list written as text",
    ),
    "cut JSON": ("p.jsonl", '{"prompt": "a"}\n{"prompt": "b', "line 2, column 12 is not JSON"),
    "key twice": ("p.json", '[{"prompt": "a", "x": 1, "prompt": "b"}]', "key 'prompt' twice"),
    "two lists": (
        "p.json",
        json.dumps({"train": RECORDS, "test": RECORDS}),
        "several lists.*'train', 'test'",
    ),
    "ragged columns": ("p.json", '{"prompt": ["a", "b"], "answer": ["c"]}', "'prompt' has 2, 'answer' has 1"),
    "numbers in a list": ("p.json", '[{"prompt": "a", "answer": [33, 34]}]', "row 1.*token_ids=True"),
    "half a surrogate": ("p.json", r'["a", "\ud83d"]', "row 2: prompt holds.*surrogate"),
    "deep": ("p.json", "[" * 33 + "]" * 33, "more than 32 levels"),
    "very deep": ("p.json", "[" * 100_000, "more than 32 levels"),
    "many rows": ("p.csv", "prompt\n" + "a\n" * 100_001, "more than 100,000 rows"),
    "many empty rows": ("p.csv", "prompt" + "\n" * 2_000_002, "more than 2,000,000 lines"),
    "many lines": ("p.jsonl", '"a"\n' * 100_001, "more than 100,000 rows"),
    "long prompt": ("p.json", json.dumps(["a" * 100_001]), "row 1: prompt is longer than 100,000"),
    "long cell": ("p.csv", "prompt\n" + "a" * 200_000, "row 1.*longer than 100,000"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_an_ambiguous_or_oversized_file_is_refused_in_one_line(read, case):
    name, data, message = REFUSED[case]
    with pytest.raises(ValueError, match=f"{name}: .*{message}") as error:
        read(data, name)
    assert "\n" not in str(error.value)


def test_a_huge_or_missing_file_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"cannot read the prompt file .*p\.csv"):
        read_prompts(tmp_path / "p.csv")
    with (tmp_path / "p.csv").open("wb") as file:
        file.truncate(2**27 + 1)
    with pytest.raises(ValueError, match="larger than 128 MiB"):
        read_prompts(tmp_path / "p.csv")


CELL = st.text("ab ,;|\t\"'\n\\=é猫0\u2028", min_size=1, max_size=8).filter(str.strip)
TABLE = st.lists(st.tuples(CELL, CELL, CELL), min_size=1, max_size=4)
QUOTING = st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
NAMES = ("prompt", "answer", "counterfactual")


@settings(max_examples=150)
@given(TABLE, st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), QUOTING)
def test_whatever_a_csv_writer_saves_is_read_back(read, table, delimiter, encoding, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([NAMES, *table])
    rows = read(text.getvalue().encode(encoding))
    assert [(row.prompt, *row.answers, row.counterfactual) for row in rows] == table


@given(TABLE, st.booleans(), st.booleans())
def test_whatever_a_json_writer_saves_is_read_back(read, table, lines, ensure_ascii):
    records = [json.dumps(dict(zip(NAMES, row)), ensure_ascii=ensure_ascii) for row in table]
    rows = read("\n".join(records) if lines else f"[{','.join(records)}]", "p.json")
    assert [(row.prompt, *row.answers, row.counterfactual) for row in rows] == table


KEYS = st.sampled_from(["prompt", "answer", "prompts", "requested_rewrite", "sentence_good", "columns", "data", "0"])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 1) | st.floats() | CELL,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=200)
@given(
    st.tuples(JUNK.map(json.dumps), st.just("p.json"))
    | st.tuples(st.lists(KEYS | st.sampled_from(',;\t"\n\r \0')).map("".join), st.just("p.csv"))
    | st.tuples(st.binary(max_size=20), st.just("p.txt"))
)
def test_any_file_gives_rows_or_a_one_line_error(read, file):
    try:
        rows = read(*file)
    except ValueError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert rows and all(row.prompt or row.answers for row in rows)
