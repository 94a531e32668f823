"""Which of the user's columns holds what: our names, the field's layouts, and near misses."""

import difflib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

# The later spellings are auto-circuit's and EAP-IG's.
SPELLINGS = {
    "prompt": ("prompt", "prompts", "clean"),
    "answer": ("answer", "answers", "correct_idx"),
    "wrong_answer": ("wrong_answer", "wrong_answers", "incorrect_idx"),
    "counterfactual": ("counterfactual", "counterfactuals", "corrupt", "corrupted"),
    "template": ("template",),
    "pair": ("pair",),
    "counterfactual_pair": ("counterfactual_pair",),
}
ANSWERS = ("answer", "wrong_answer")
BLIMP_PREFIX = {
    "prompt": "one_prefix_prefix",
    "answer": "one_prefix_word_good",
    "wrong_answer": "one_prefix_word_bad",
}
BLIMP_SENTENCES = {"answer": "sentence_good", "wrong_answer": "sentence_bad"}
_COUNTERFACT = {"prompt": "prompt", "answer": "target_true.str", "wrong_answer": "target_new.str"}
_TOKEN_ID_COLUMNS = ("correctidx", "incorrectidx")
_HINTS = {
    "wrong_answer": "wrong|incorrect|distractor|foil|badanswer|falseanswer|targetfalse",
    "counterfactual": "counterfact|corrupt",
    "answer": "correct|rightanswer|trueanswer",
}
ABSENT: Any = object()


@dataclass(frozen=True)
class ColumnMap:
    """Where a file keeps each part of a row."""

    paths: Mapping[str, str]
    """Our name to the user's."""
    sentences: Mapping[str, str] | None = None
    """BLiMP: the paths for a row that has no prefix."""
    subject: str | None = None
    """CounterFact: the path of what fills `{}` in the prompt."""


def key(name: object) -> str:
    """A column name without its case, spacing, hyphens and underscores."""
    return _key(name) if isinstance(name, str) and len(name) < 200 else str(name)


@lru_cache(maxsize=1024)
def _key(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]", "", name).casefold()


def lookup(record: Any, path: str) -> Any:
    """The value at a column name or a dotted path, or `ABSENT`."""
    if isinstance(record, list):
        record = dict(enumerate(record))
    if not isinstance(record, Mapping):
        return ABSENT
    wanted = key(path)
    found = [name for name in record if key(name) == wanted]
    if len(found) > 1:
        raise ValueError(f"two columns are named {path!r}: rename or remove one")
    if found:
        return record[found[0]]
    for name, value in record.items():
        if wanted.startswith(f"{key(name)}."):
            return lookup(value, wanted[len(key(name)) + 1 :])
    return ABSENT


def mapping(**columns: object) -> str:
    """The argument that maps these columns, for a message."""
    return f"`columns={json.dumps(columns, ensure_ascii=False, default=str)}`"


def check_mapping(columns: Mapping[str, str] | None) -> dict[str, str]:
    """`columns`, keyed by our own spelling of each name."""
    ours = {key(name): name for name in SPELLINGS}
    if not isinstance(columns, Mapping | None):
        raise ValueError(f"columns must be a dict such as {{'prompt': 'text'}}, not {columns!r}")
    for name in columns or {}:
        if key(name) not in ours:
            raise ValueError(f"`columns=` maps {name!r}, which is not one of {', '.join(SPELLINGS)}")
    return {ours[key(name)]: "" if path is None else str(path).strip() for name, path in (columns or {}).items()}


def is_header(names: Sequence[str], columns: Mapping[str, str]) -> int:
    """How many of a line's cells are known column names; 0 unless one of them leads to a prompt."""
    leads = (*SPELLINGS["prompt"], BLIMP_PREFIX["prompt"], "sentence_good", "requested_rewrite.prompt")
    keys = {key(name) for name in names}
    if keys.isdisjoint(map(key, [columns["prompt"]] if columns.get("prompt") else leads)):
        return 0
    others = [*columns.values(), *(name for spellings in SPELLINGS.values() for name in spellings)]
    return len(keys.intersection(map(key, (*leads, *others))) - {""})


def is_answer(name: str, columns: Mapping[str, str]) -> bool:
    spellings = (n for ours in ANSWERS for n in (*SPELLINGS[ours], BLIMP_PREFIX[ours], columns.get(ours, "")))
    return key(name) in map(key, spellings)


def missing_prompt(names: Iterable[object], columns: Mapping[str, str]) -> ValueError:
    if columns.get("prompt"):
        return _missing("prompt", columns["prompt"], names)
    return ValueError(
        f"there is no 'prompt' column among {_shown(names)}: name the columns in a header, "
        f"or map yours with {mapping(prompt='NAME', answer='NAME')}"
    )


def map_columns(records: Sequence[Mapping[Any, Any]], columns: Mapping[str, str], token_ids: bool) -> ColumnMap:
    """Recognise the layout. The user's `columns` come first, and an empty one leaves that part out."""
    names = list(dict.fromkeys(name for record in records for name in record))
    keys = {key(name) for name in names}

    def has(path: str) -> bool:
        # The first test spares a search of every record for a column that none has.
        wanted = key(path)
        near = any(wanted == name or wanted.startswith(f"{name}.") for name in keys)
        return near and any(lookup(record, path) is not ABSENT for record in records)

    for ours, path in columns.items():
        if path and not has(path):
            raise _missing(ours, path, names)

    paths, sentences, subject = dict(columns), None, None
    for prefix in ("requested_rewrite.", "requested_rewrite.0.", ""):
        if has(f"{prefix}target_true.str") and has(f"{prefix}prompt"):
            if has("requested_rewrite.1"):
                raise ValueError("a case has several rewrites under 'requested_rewrite': give each its own row")
            paths = {ours: prefix + path for ours, path in _COUNTERFACT.items()} | paths
            subject = f"{prefix}subject" if key(paths["prompt"]) == key(f"{prefix}prompt") else None
            break
    has_prompt = "prompt" in paths or any(map(has, SPELLINGS["prompt"]))
    if not has_prompt and (has("sentence_good") or has(BLIMP_PREFIX["prompt"])):
        paths, sentences = BLIMP_PREFIX | paths, BLIMP_SENTENCES | paths

    taken = {key(path) for path in paths.values()}
    for ours, spellings in SPELLINGS.items():
        found = [name for name in spellings if ours not in paths and key(name) in keys - taken]
        if "prompt" in columns or "answer" in columns or len(found) > 1:
            found = [name for name in found if token_ids or key(name) not in _TOKEN_ID_COLUMNS]
        if token_ids:
            found = [name for name in found if key(name) in _TOKEN_ID_COLUMNS] or found
        if len(found) > 1:
            raise ValueError(
                f"both {found[0]!r} and {found[1]!r} could be the {ours}: choose with {mapping(**{ours: 'NAME'})}"
            )
        if found:
            paths[ours] = found[0]
    if not paths.get("prompt"):
        raise missing_prompt(names, columns)
    if not token_ids and (ids := [path for path in paths.values() if key(path) in _TOKEN_ID_COLUMNS]):
        raise ValueError(
            f"{ids[0]!r} holds token ids, which may be another model's: pass `token_ids=True` if "
            f"they are this model's, or map a column of text with {mapping(answer='NAME')}, or none with "
            f"{mapping(answer='')}"
        )
    _refuse_near_misses(names, paths, columns)
    return ColumnMap({ours: path for ours, path in paths.items() if path}, sentences, subject)


def _refuse_near_misses(names: list[Any], paths: Mapping[str, str], columns: Mapping[str, str]) -> None:
    """A dropped `wrong_answer` would change the metric and still give a plausible number."""
    ours_by_key = {key(name): name for name in SPELLINGS}
    used = {key(name) for path in paths.values() for name in (path, path.split(".")[0])}
    for name in names:
        text = key(name)
        if text in used or text.endswith(("id", "idx", "ids", "index")):
            continue
        close = [ours_by_key[match] for match in difflib.get_close_matches(text, ours_by_key, 1, 0.8)]
        hinted = [ours for ours, pattern in _HINTS.items() if re.match(pattern, text)]
        for ours in (close or hinted)[:1]:
            numbered = re.fullmatch(rf"{key(ours)}\.?[0-9]+", text)
            if ours not in columns and (ours not in paths or numbered):
                raise ValueError(
                    f"the column {name!r} looks like {ours!r}: rename it, or pass {mapping(**{ours: name})} to "
                    f"use it, or {mapping(**{ours: paths.get(ours, '')})} to leave it out"
                )


def _missing(ours: str, path: str, names: Iterable[object]) -> ValueError:
    return ValueError(f"`columns=` maps {ours} to {path!r}, but there is no such column among {_shown(names)}")


def _shown(names: Iterable[object]) -> str:
    shown = [repr(str(name)[:40]) for name in names if name != ""]
    return ", ".join(shown[:12]) + (" and more" if len(shown) > 12 else "") or "none"
