"""The command `headgate heads`."""

import argparse
from pathlib import Path

from .._analysis.kinds import head_kinds
from .._model import Model
from .._networks.description import ModelDescription
from .._parts import count_of
from .._report import save_numbers, save_run
from .._scores.summary import summary
from .options import MODEL_HELP, memory_size

SUMMARY = "list a model's stacks, layers and heads, without downloading its weights; or find the kinds of its heads"
EXAMPLE = "headgate heads google-t5/t5-small\n  headgate heads gpt2 --kinds"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    parser.add_argument(
        "--kinds", action="store_true", help="run the model to find its previous-token, duplicate and induction heads"
    )
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32", help="for --kinds")
    parser.add_argument(
        "--memory", type=memory_size, metavar="SIZE", help="for --kinds, to use on each device, such as 4GiB"
    )
    parser.add_argument("--out", metavar="DIR", help="with --kinds, store a run for each kind in DIR")
    parser.add_argument("--overwrite", action="store_true", help="replace different runs in DIR")


def run(args: argparse.Namespace) -> None:
    if args.out and not args.kinds:
        raise ValueError("--out stores what --kinds finds: pass that too")
    description = ModelDescription(args.model, args.revision)
    layout = description.outline.layout
    if not args.kinds:
        print(layout)
        print(f"{count_of(layout)}; stacks:", ", ".join(dict.fromkeys(layer.stack for layer in layout.layers)))
        return
    model = Model(description.load(args.dtype, memory=args.memory), description)
    kinds = head_kinds(model, memory=args.memory)
    print(*(summary(scores, 5) for scores in kinds.values()), sep="\n\n")
    if not args.out:
        return
    runs = {Path(args.out).expanduser() / kind: scores for kind, scores in kinds.items()}
    # The numbers of every kind are stored before any is drawn.
    for folder, scores in runs.items():
        save_numbers(scores, folder, args.command, args.overwrite)
    for folder, scores in runs.items():
        save_run(scores, folder, command=args.command, overwrite=args.overwrite)
