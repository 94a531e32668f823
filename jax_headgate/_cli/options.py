"""The arguments that the analysis commands share."""

import argparse
import json
import re
from collections.abc import Sequence
from typing import Any

from .._ablations import all_ablations
from .._ablations.strength import checked_strengths
from .._metrics import all_metrics
from .._parts import gateable_parts
from .._prompts.last_turn import LAST_TURNS

DEFAULT_MODEL = "openai-community/gpt2"
MODEL_HELP = "a name on the Hugging Face hub, or a folder"

_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}
# These commands of LaTeX only happen to begin like an escape.
_LATEX = "times|text|textbf|textit|tfrac|theta|tau|tan|tilde|triangle|neq|nabla|notin"
_ESCAPE = re.compile(rf"\\(?!(?:{_LATEX})(?![a-zA-Z]))([nt\\])")
# Each of these flags takes a list or a file, so a second one would be meant as an addition, and not as a correction.
_ONCE: tuple[str, ...] = ("--heads", "--keep", "--only", "--into", "--parts", "--reference", "--test", "--prompt")
_ONCE += ("--add", "--project-out", "--strength", "--labels")
_NUMBERS = re.compile(r"[-+]?\.?[0-9][-+0-9.,eE ]*")


def add_common(parser: argparse.ArgumentParser, defaults: bool = True, scored: bool = True) -> None:
    """Add the arguments that all analyses take.

    With `defaults`, MODEL and PROMPTS may be left out. A command that is not `scored` has no metric, no counterfactuals
    and no edges, and runs on one device.
    """
    if defaults:
        parser.add_argument(
            "model", metavar="MODEL", nargs="?", default=DEFAULT_MODEL, help=f"{MODEL_HELP} (default: GPT-2)"
        )
    else:
        parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    bundled = " (default: 32 indirect-object prompts)" if defaults else ""
    parser.add_argument(
        "prompts", metavar="PROMPTS", nargs="?", help=f"a CSV, TSV, JSON, Parquet, .xlsx or .txt file{bundled}"
    )

    experiment = parser.add_argument_group("experiment")
    add = experiment.add_mutually_exclusive_group().add_argument
    ablations = [name for name, each in all_ablations().items() if scored or not each.needs_counterfactuals]
    add("--ablate", choices=ablations, help="what stands in for a head (default: zero)")
    holds = "arrays as .npy, .npz or .safetensors, or prompts, whose mean difference from their counterfactuals it is"
    add("--add", metavar="FILE", help=f"steer by adding a vector: {holds}")
    add("--project-out", metavar="FILE", help="steer by removing directions, which are given as for --add")
    add = experiment.add_argument
    add("--reference", metavar="FILE", help="take means over these prompts instead")
    parts = f"any of {', '.join(gateable_parts())}, such as head,mlp"
    if scored:
        add("--parts", default="head", help=f"what has gates: {parts}; or edge (default: head)")
    else:
        add("--parts", help=f"what has gates: {parts} (default: those that --heads names)")
    if scored:
        add("--restore", action="store_true", help="run each counterfactual, and patch from its prompt")
        usual = "the answer's log-probability minus the wrong one's"
        add("--metric", choices=list(all_metrics()), default="logprob", help=f"default: {usual}")
    else:
        parser.set_defaults(restore=False, metric=None, devices=None, distributed=None)
    add("--chat", action="store_true", help="put each prompt through the model's chat template, as a user's turn")
    add(
        "--chat-option",
        action="append",
        default=[],
        type=_chat_option,
        metavar="NAME=VALUE",
        help="set a variable of the chat template, such as enable_thinking=false; may be repeated",
    )
    add(
        "--last-turn",
        choices=LAST_TURNS,
        help="what a chat's last turn is, if it is the assistant's (default: the answer, unless the row has another)",
    )
    add("--bos", action="store_true", help="begin each prompt with the beginning-of-sequence token")
    add("--verbatim", action="store_true", help="take the space between prompt and answer exactly as written")
    add(
        "--columns",
        type=_columns,
        action=_AddColumns,
        metavar="OURS=YOURS,...",
        help="where a column is, such as prompt=text,answer=label; with no header, prompt=1,answer=2",
    )
    add("--token-ids", action="store_true", help="read answers, and lists of numbers, as this model's token ids")
    add(
        "--prompt",
        type=unescaped,
        metavar="PATTERN",
        help=r'build each prompt from columns, as "Q: {question}\nA:" does, where \n is a line break',
    )
    add(
        "--labels",
        type=_labels,
        metavar="LABEL=TEXT,...",
        help="spell out the answer's column, or else one called label, such as 0=False,1=True",
    )
    add("--encoding", metavar="NAME", help="of a file that is not Unicode, such as cp1252")
    add("--skip-bad-rows", action="store_true", help="leave out the rows that cannot be used, and list them")

    add = parser.add_argument_group("from a data set to a study, in this order").add_argument
    add("--shots", type=int, default=0, metavar="K", help="put K other rows, with their answers, before each prompt")
    add(
        "--pair",
        action="store_true",
        help="take a row's counterfactual and wrong answer from another row, with as many tokens and another answer",
    )
    add("--keep-correct", action="store_true", help="keep the rows that the unchanged model gets right")
    add("--sample", type=positive, metavar="N", help="take N of the rows that are left")
    add("--seed", type=int, default=0, help="it draws these, and all else that is random (default: 0)")

    add = parser.add_argument_group("output").add_argument
    add(
        "--out",
        metavar="DIR",
        required=not defaults,
        help="the folder to write (default: named after the run)" if defaults else "the folder to write",
    )
    add("--overwrite", action="store_true", help="replace a different run in DIR")

    add = parser.add_argument_group("model and devices").add_argument
    add("--revision", help="a branch, tag or commit on the hub")
    add(
        "--dtype",
        choices=("float32", "bfloat16"),
        default="float32",
        help="bfloat16 is faster on hardware that has it, and leaves effects right to about 1%% (default: float32)",
    )
    add("--memory", type=memory_size, metavar="SIZE", help="to use on each device, weights included, such as 4GiB")
    add(
        "--shard",
        action="store_true",
        default=None,
        help="split the weights over all local devices, even if they fit one",
    )
    if not scored:
        return
    add("--devices", type=positive, metavar="N", help="how many local devices to use (default: all)")
    add(
        "--distributed",
        nargs="?",
        const=(),
        type=_cluster,
        metavar="HOST:PORT,COUNT,INDEX",
        help="be one of several processes; with no value, JAX detects the cluster",
    )


def add_strength(parser: argparse.ArgumentParser, several: bool = True) -> None:
    """Add `--strength`. Its value is `None`, a number, or with `several` a list of them."""
    meaning = "how far to go towards what stands in for a part, such as the multiple of --add's vector"
    if several:
        parser.add_argument(
            "--strength", type=_strengths, metavar="X,...", help=f"{meaning}; a list tries each (default: 1)"
        )
    else:
        parser.add_argument("--strength", type=_strength, metavar="X", help=f"{meaning} (default: 1)")


def with_numbers_attached(words: Sequence[str]) -> list[str]:
    """Attach numbers to their flags, since `argparse` would take `-2,1` or `-1e3` for a flag of its own.

    >>> with_numbers_attached(["--strength", "-2,", "1", "4", "--seed", "3"])
    ['--strength=-2, 1 4', '--seed', '3']
    """
    attached: list[str] = []
    for word in words:
        if attached and attached[-1] in ("--strength", "--scale") and _NUMBERS.fullmatch(word):
            attached[-1] += f"={word}"
        elif attached and attached[-1].startswith("--strength=") and _NUMBERS.fullmatch(word):
            attached[-1] += f" {word}"
        else:
            attached.append(word)
    return attached


def add_holdout(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--holdout", type=float, default=0.25, help="the fraction of PROMPTS to test on (default: 0.25)")
    group.add_argument("--test", metavar="FILE", help="fit on all of PROMPTS, and test on these")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def memory_size(text: str) -> int:
    parts = re.fullmatch(r"([0-9]*\.?[0-9]+) *([kmgt])(b|ib|)", text.strip().lower())
    if not parts or not float(parts[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4GiB or 500MB")
    return round(float(parts[1]) * (1000 if parts[3] == "b" else 1024) ** ("kmgt".index(parts[2]) + 1))


def unescaped(text: str) -> str:
    r"""Read `\n`, `\t` and `\\` in a flag's text, which a shell passes on as they were typed.

    >>> unescaped(r"Q: {question}\nA: 2 \times 3 is \boxed")
    'Q: {question}\nA: 2 \\times 3 is \\boxed'
    """
    return _ESCAPE.sub(lambda found: _ESCAPES[found[1]], text)


def refuse_repeats(parser: argparse.ArgumentParser, words: Sequence[str]) -> None:
    """Refuse a flag that is given twice, if `argparse` would drop a list or a file by keeping only the last."""
    flags = [word.partition("=")[0] for word in words]
    for flag in _ONCE:
        if flags.count(flag) > 1:
            parser.error(f"{flag} is given twice: give it once, with commas between the names if it takes several")


class _AddColumns(argparse.Action):
    """Gathers the pairs of every `--columns`, and refuses a name that they map to two columns."""

    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, pairs: Any, _: Any = None) -> None:
        columns = dict(args.columns or {})
        for ours, yours in pairs:
            if columns.setdefault(ours, yours) != yours:
                raise argparse.ArgumentError(self, f"{ours} is mapped to both {columns[ours]!r} and {yours!r}")
        args.columns = columns


def _strengths(text: str) -> float | list[float]:
    try:
        strengths = checked_strengths([float(word) for word in text.strip("[]").replace(",", " ").split()])
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number, or a list such as -2,0.5,4") from None
    return strengths if len(strengths) > 1 else strengths[0]


def _strength(text: str) -> float:
    strength = _strengths(text)
    if isinstance(strength, list):
        raise argparse.ArgumentTypeError(f"{text!r} is a list: give one number, or try several with headgate ablate")
    return strength


def _columns(text: str) -> list[tuple[str, str]]:
    pairs = [part.split("=", 1) for part in text.split(",")]
    if any(len(pair) != 2 for pair in pairs):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form prompt=text,answer=label")
    return [(ours.strip(), yours.strip()) for ours, yours in pairs]


def _labels(text: str) -> dict[str, str]:
    """Read `0=False,1=True`. A comma belongs to an answer unless another label follows it."""
    labels: dict[str, str] = {}
    for part in re.split(r",(?=[^,=]*=)", text.rstrip(", ")):
        label, equals, answer = part.partition("=")
        if not equals or not label.strip() or not answer.strip():
            raise argparse.ArgumentTypeError(f"{text!r} is not of the form 0=False,1=True")
        if label.strip() in labels:
            raise argparse.ArgumentTypeError(f"the label {label.strip()!r} is given twice")
        # In `0 = False` the space is padding. In `0= False` it is the answer's own.
        labels[label.strip()] = answer.strip() if label.endswith(" ") else answer.rstrip()
    return labels


def _chat_option(text: str) -> tuple[str, object]:
    """Read `NAME=VALUE`. The value is JSON if it can be, and otherwise text."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form enable_thinking=false")
    # As text, Python's spelling `False` would count as true.
    constants = {"true": True, "false": False, "none": None}
    if value.lower() in constants:
        return name, constants[value.lower()]
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def _cluster(text: str) -> tuple[str, int, int]:
    parts = re.fullmatch(r"(.+:[0-9]+),([0-9]+),([0-9]+)", text)
    if not parts or int(parts[3]) >= int(parts[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT,COUNT,INDEX with INDEX below COUNT")
    return parts[1], int(parts[2]), int(parts[3])
