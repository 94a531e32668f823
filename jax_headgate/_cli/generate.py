"""The command `headgate generate`."""

import argparse
import shutil
import textwrap
from functools import partial
from itertools import zip_longest

from .._ablations import Steering
from .._analysis.generate import generate
from .._analysis.generate_trials import plan_trials
from .._analysis.generate_words import TEXTS_FILE
from .._generation import Sampling, check_question, check_study, checked_names, checked_stops, parts_named
from .._generation.choice import written_out
from .._media import MediaStudy
from .._media.speech import check_transcription
from .._parts import HEADS_ONLY
from .._scores import Scores, reading
from .._scores.data import clip
from .job import Job, question_of
from .options import add_common, add_strength, positive, unescaped
from .steering import holds_arrays, read_steering, steering_file

SUMMARY = "show the text that a model writes when some parts are ablated or steered, beside random controls"
EXAMPLE = "headgate generate gpt2 prompts.csv --heads 9.6,9.9"

_OF_TRIALS = "heads", "strength", "controls", "seed", "max_new_tokens", "new_tokens_only"
_ROWS_SHOWN, _NARROWEST = 10, 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser, scored=False)
    parser.add_argument("--heads", required=True, help="the parts to ablate or steer, such as 9.6,9.9 or resid.3")
    add_strength(parser)
    parser.add_argument(
        "--new-tokens-only",
        action="store_true",
        help="leave the prompt as it is, so that the second new token is the first that can change",
    )
    parser.add_argument(
        "--controls",
        type=positive,
        default=1,
        metavar="N",
        help="random sets, or when steering random directions, to try (default: 1)",
    )
    parser.add_argument("--max-new-tokens", type=positive, default=32, metavar="N", help="default: 32")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, which takes the likeliest token")
    parser.add_argument("--top-p", type=float, default=1.0, help="sample from this much probability (default: 1)")
    parser.add_argument(
        "--stop",
        action="append",
        type=unescaped,
        metavar="TEXT",
        help=r"end each text before this, where \n is a line break; may be repeated",
    )


def run(args: argparse.Namespace) -> None:
    # All this is checked again by `generate`, but here it is refused before the weights are read.
    Sampling.checked(args.temperature, args.top_p, args.seed)
    checked_stops(args.stop)
    names = checked_names(args.heads)
    has_chosen_parts = args.parts is not None
    if not has_chosen_parts:
        args.parts = ",".join(parts_named(names, _steering_in_file(args), HEADS_ONLY).names)
    check_question(question_of(args))
    job = Job(args, generates=True)
    trials = {name: getattr(args, name) for name in _OF_TRIALS}
    if not has_chosen_parts:
        # The pattern `*.1` means heads, even where a name beside it has given the MLPs gates too.
        trials["heads"] = written_out(names, job.description.outline, HEADS_ONLY)
    else:
        job.check_names(args.heads)
    plan_trials(job.study, **trials)
    if isinstance(job.study, MediaStudy):
        check_transcription(job.study, args.max_new_tokens)
    else:
        check_study(job.study, args.max_new_tokens)

    job.run(partial(generate, **trials, temperature=args.temperature, top_p=args.top_p, stop=args.stop), show=_shown)


def _steering_in_file(args: argparse.Namespace) -> Steering | None:
    """Read the arrays that the command was given, if there are any. Their names may need parts too."""
    given = steering_file(args)
    return read_steering(*given) if given is not None and holds_arrays(given[1]) else None


def _shown(scores: Scores) -> str:
    """Lay the first texts out in a column for each set of gates, or a row for each strength, above the summary."""
    names, texts = list(scores.details["rates"]), scores.details["texts"]
    width = max(_NARROWEST, (shutil.get_terminal_size((120, 24)).columns + 3) // len(names) - 3)

    def columns(cells: list[str]) -> list[str]:
        wrapped = zip_longest(*(textwrap.wrap(cell, width) for cell in cells), fillvalue="")
        return [" | ".join(cell.ljust(width) for cell in line).rstrip() for line in wrapped]

    def listed(cells: list[str]) -> list[str]:
        labels = [clip(name, 60) for name in names]
        return [f"  {label.ljust(max(map(len, labels)))}  {cell}" for label, cell in zip(labels, cells)]

    by_strength = "strength" in scores.settings
    laid_out = listed if by_strength else columns
    rows = reading.example_rows(scores)
    lines = [] if by_strength else ["", *columns(names)]
    for (number, prompt), *written in list(zip(rows, *texts))[:_ROWS_SHOWN]:
        # As a Python literal, no text can move the cursor or pass for empty.
        lines += ["", f"row {number}: {clip(prompt, 100)!r}", *laid_out(list(map(repr, written)))]
    if len(rows) > _ROWS_SHOWN:
        lines += ["", f"and {len(rows) - _ROWS_SHOWN:,} more rows, in {TEXTS_FILE}"]
    return "\n".join([*lines, "", str(scores)])
