"""`headgate ablate`."""

import argparse

from .._analysis.ablate import ablate
from .job import Job
from .options import add_common

SUMMARY = "ablate some heads together, or all but some"
EXAMPLE = "headgate ablate gpt2 prompts.csv --heads 9.6,9.9"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--heads", help="the heads to ablate, such as 9.6,9.9")
    which.add_argument("--keep", metavar="HEADS", help="the only heads to leave alone")
    parser.add_argument("--scale", type=float, default=0.0, help="the gate of the ablated heads (default: 0)")
    parser.add_argument("--faithfulness", action="store_true", help="also give (kept - none) / (all - none)")


def run(args: argparse.Namespace) -> None:
    job = Job(args)
    job.check_names(args.heads or args.keep)
    job.run(
        lambda experiment: ablate(
            experiment, args.heads, keep=args.keep, scale=args.scale, faithfulness=args.faithfulness
        )
    )
