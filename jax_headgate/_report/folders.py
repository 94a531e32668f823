"""Take the author's folders out of a run before it is drawn. A page is for sending to others, who lack those folders.

An absolute path keeps only its last name, or as many as it takes to tell it from the run's other paths:

    /home/ann/ioi.csv  /home/ann/a/final  /home/ann/b/final    become    ioi.csv  a/final  b/final

`run.json` and `scores.npz` keep the whole paths.
"""

import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import PurePath
from typing import Any

from .._analysis.captions import LONGEST_VALUE
from .._analysis.compare_words import COMMANDS
from .._scores import Scores
from .._scores.data import clip
from .._scores.intervention import settings_of_run
from .._scores.reading import LONGEST_MODEL_NAME

_SETTINGS_WITH_PATHS = "model", "base", "prompts", "steering_file"
_DETAILS_THAT_QUOTE_THEM = "warnings", "runs", "titles", "subtitles", "methods"
# What follows one of these flags is text, even if it looks like a path.
_FLAGS_OF_TEXT = "--prompt", "--stop"


def without_folders(scores: Scores, command: str | None) -> tuple[Scores, str | None]:
    """Shorten every absolute path in a result's settings, labels and words, and in its command."""
    scores = _without_folder_of_media(scores)
    commands = [command, *scores.details.get(COMMANDS, ())]
    short = _shortened({*_paths_in_settings(scores.settings), *(path for one in commands for path in _paths_in(one))})
    if not short:
        return scores, command

    # A comparison's words hold the names of its runs' models, which may have been clipped.
    lengths = LONGEST_VALUE, LONGEST_MODEL_NAME
    spellings = {clip(path, length): name for path, name in short.items() for length in lengths} | short
    details = dict(scores.details)
    for key in details.keys() & _DETAILS_THAT_QUOTE_THEM:
        details[key] = [_replaced(text, spellings) for text in details[key]]

    in_commands = short | {shlex.quote(path): shlex.quote(name) for path, name in short.items()}
    command, *earlier = (one and _replaced(one, in_commands) for one in commands)
    if earlier:
        details[COMMANDS] = earlier
    return replace(scores, settings=_with_short_paths(scores.settings, short), details=details), command


def _paths_in(command: str | None) -> Iterator[str]:
    try:
        words = shlex.split(command or "")
    except ValueError:
        return  # A user's own words, given as `command=`, need not be in a shell's syntax.
    for before, word in pairwise(["", *words]):
        flag, value = word.partition("=")[::2] if word.startswith("--") else (before, word)
        if flag not in _FLAGS_OF_TEXT and _is_path(value):
            yield value


def _paths_in_settings(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _paths_in_settings(value)
        elif name in _SETTINGS_WITH_PATHS and _is_path(value):
            yield value


def _with_short_paths(settings: Mapping[str, Any], short: Mapping[str, str]) -> dict[str, Any]:
    changed = dict(settings)
    for name, value in settings.items():
        if isinstance(value, Mapping):
            changed[name] = _with_short_paths(value, short)
        elif isinstance(value, str):
            changed[name] = short.get(value, value)
    return changed


def _is_path(value: object) -> bool:
    return isinstance(value, str) and os.path.isabs(value) and bool(PurePath(value).name)


def _shortened(paths: set[str]) -> dict[str, str]:
    short = {}
    for path in paths:
        parts = PurePath(path).parts
        others = {PurePath(other).parts for other in paths} - {parts}
        count = 1
        while any(other[-count:] == parts[-count:] for other in others):
            count += 1
        short[path] = str(PurePath(*parts[-count:]))
    return short


def _replaced(text: str, replacements: Mapping[str, str]) -> str:
    # A folder's path begins the paths of its files, so the longest goes first.
    for old in sorted(replacements, key=len, reverse=True):
        text = text.replace(old, replacements[old])
    return text


def _without_folder_of_media(scores: Scores) -> Scores:
    """Shorten the labels of images and recordings, which are the paths of their files."""
    if "medium" not in settings_of_run(scores):
        return scores
    task = scores.details.get("task", {})
    labels = [label for label in (*scores.examples, task.get("prompt"), task.get("counterfactual")) if _is_path(label)]
    if not labels:
        return scores
    folder = os.path.join(os.path.commonpath([os.path.dirname(label) for label in labels]), "")

    def without_folder(value: Any) -> Any:
        """Go through JSON values, since the labels are repeated in the task, in overlays and in warnings."""
        if isinstance(value, Mapping):
            return {name: item if name == "jpeg" else without_folder(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(without_folder, value))
        return value.replace(folder, "") if isinstance(value, str) else value

    if folder == PurePath(folder).anchor:
        return scores  # The files share no folder.
    return replace(scores, examples=without_folder(scores.examples), details=without_folder(scores.details))
