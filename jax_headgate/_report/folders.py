"""Take the author's folders out of a run before it is drawn. A page is for sending to others, who lack those folders.

An absolute path keeps only its last name, or as many as it takes to tell it from the run's other paths:

    /home/ann/ioi.csv  /home/ann/a/final  /home/ann/b/final    become    ioi.csv  a/final  b/final

A prompt stays as it is, even if it holds a path. `run.json` and `scores.npz` keep the whole paths.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from .._analysis.captions import LONGEST_VALUE
from .._analysis.compare_words import COMMANDS
from .._scores import Scores
from .._scores.data import clip
from .._scores.intervention import settings_of_run
from .._scores.reading import LONGEST_MODEL_NAME
from .commands import arguments_of, with_values_replaced

_SETTINGS_WITH_PATHS = "model", "base", "prompts", "steering_file"
_PLACES = "first", "second"
"""The settings under which a comparison keeps those of its two runs."""
_TITLES_OF_RUNS = "titles", "subtitles", "methods"
"""The details of a comparison that have a text for each run, whose first path is that of the run's model."""
_SENTENCES_ON_MEDIA = "warnings", "methods", "shared_task"
# This matches the folders of an absolute path in a sentence. Their names may hold spaces, so the path is taken to end
# at punctuation, or at a file's suffix that a space follows.
_FOLDERS_IN_A_SENTENCE = re.compile(r"""(?<![^\s'"“(])/(?:(?:(?!\.\w+\s|[;:] )[^/“”\n])+/)+(?=[^\s”])""")


def without_folders(scores: Scores, command: str | None) -> tuple[Scores, str | None]:
    """Shorten every absolute path in a result's settings, labels and words, and in its command."""
    scores, command = _without_folders_of_settings(scores, command)
    if "medium" in settings_of_run(scores):
        scores = _without_folders_of_media(scores)
    return scores, command


def _without_folders_of_settings(scores: Scores, command: str | None) -> tuple[Scores, str | None]:
    """Shorten the paths of models, prompt files and results, in the settings and in the commands alike."""
    compared = {place: run for place in _PLACES if isinstance(run := scores.settings.get(place), Mapping)}
    earlier = scores.details.get(COMMANDS, ()) if compared else ()

    in_settings = [name for run in (scores.settings, *compared.values()) for name in _names_of_files(run).values()]
    paths, taken = set(filter(_is_path, in_settings)), _names_in_the_way(in_settings)
    for one in filter(None, (command, *earlier)):
        arguments = list(arguments_of(one))
        paths.update(each.value for each in arguments if _is_path(each.value))
        # The first two words are the program and its analysis. Other flags, such as `--ablate`, take no files.
        taken |= _names_in_the_way([each.value for each in arguments[2:] if each.flag in ("", "--out")])
    short = _shortened(paths, taken)
    if not short:
        return scores, command

    settings = _with_short_paths(scores.settings, short)
    settings |= {place: _with_short_paths(run, short) for place, run in compared.items()}
    details = {**scores.details, **_words_of_comparison(scores.details, list(compared.values()), short)}
    if earlier:
        details[COMMANDS] = [one and with_values_replaced(one, short) for one in earlier]
    return replace(scores, settings=settings, details=details), command and with_values_replaced(command, short)


def _is_path(text: str) -> bool:
    """Tell whether a text is an absolute path of the author's own. Every machine has `/` and `/dev/null`."""
    return os.path.isabs(text) and bool(PurePath(text).name) and os.path.dirname(text) != "/dev"


def _names_of_files(settings: Mapping[str, Any]) -> dict[str, str]:
    return {name: settings[name] for name in _SETTINGS_WITH_PATHS if isinstance(settings.get(name), str)}


def _names_in_the_way(names: Collection[str]) -> set[str]:
    """Find the relative names that one of the absolute paths among `names` would be mistaken for, once shortened."""
    endings = {ending for path in filter(_is_path, names) for ending in _endings(path)}
    return endings & {str(PurePath(name)) for name in names}


def _endings(path: str) -> list[str]:
    """List the relative paths that an absolute one ends in.

    >>> _endings("/a/b/c")
    ['c', 'b/c', 'a/b/c']
    """
    names = PurePath(path).parts[1:]
    return [os.path.join(*names[start:]) for start in reversed(range(len(names)))]


def _shortened(paths: Iterable[str], taken: Collection[str]) -> dict[str, str]:
    """Give each path its shortest ending that no other has, and that is not `taken`."""
    endings = {path: _endings(path) for path in paths}
    distinct = set(map(tuple, endings.values()))  # `/a/b` and `/a/b/` are one path.
    counts = Counter(ending for own in distinct for ending in own)
    short = {}
    for path, own in endings.items():
        free = (ending for ending in own if counts[ending] == 1 and ending not in taken)
        short[path] = next(free, own[-1])
    return short


def _with_short_paths(settings: Mapping[str, Any], short: Mapping[str, str]) -> dict[str, Any]:
    return {**settings, **{name: short.get(path, path) for name, path in _names_of_files(settings).items()}}


def _words_of_comparison(
    details: Mapping[str, Any], runs: list[Mapping[str, Any]], short: Mapping[str, str]
) -> dict[str, list[str]]:
    """Shorten the paths in what a comparison wrote of each run.

    Those were clipped, which may have made two of them alike. So each text is read with its own run's settings.
    """
    words = {key: list(details[key]) for key in ("runs", *_TITLES_OF_RUNS) if runs and key in details}
    for key, texts in words.items():
        for index, (text, run) in enumerate(zip(texts, runs)):
            for name, path in _names_of_files(run).items():
                if path not in short:
                    continue
                if key == "runs":
                    text = text.replace(f"({name}: {clip(path, LONGEST_VALUE)})", f"({name}: {short[path]})")
                elif name == "model":
                    text = text.replace(clip(path, LONGEST_MODEL_NAME), short[path], 1)
            texts[index] = text
    return words


def _without_folders_of_media(scores: Scores) -> Scores:
    """Shorten the paths of images and recordings. They are the examples' labels, and sentences quote them too."""
    task = scores.details.get("task", {})
    labels = [label for label in (*scores.examples, task.get("prompt"), task.get("counterfactual")) if label]
    short = _shortened(filter(_is_path, labels), _names_in_the_way(labels))

    def as_label(text: str) -> str:
        return short.get(text, text)

    def as_sentence(text: str) -> str:
        return _FOLDERS_IN_A_SENTENCE.sub("", text)

    def with_short_causes(settings: Mapping[str, Any]) -> dict[str, Any]:
        changed = dict(settings)
        for name, value in settings.items():
            if name == "skipped_rows":
                changed[name] = _map_texts(as_sentence, value)
            elif name in _PLACES:
                changed[name] = with_short_causes(value)
        return changed

    details = _map_texts(as_label, scores.details)
    details |= {key: _map_texts(as_sentence, details[key]) for key in _SENTENCES_ON_MEDIA if key in details}
    examples = _map_texts(as_label, scores.examples)
    return replace(scores, examples=examples, settings=with_short_causes(scores.settings), details=details)


def _map_texts(change: Callable[[str], str], value: Any) -> Any:
    """Apply `change` to every text in a JSON value."""
    if isinstance(value, Mapping):
        return {name: _map_texts(change, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_map_texts(change, item) for item in value)
    return change(value) if isinstance(value, str) else value
