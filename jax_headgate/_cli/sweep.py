"""`headgate sweep`."""

import argparse

from .._analysis.sweep import sweep
from .job import Job
from .options import add_common

SUMMARY = "ablate each head on its own, exactly"
EXAMPLE = "headgate sweep gpt2 prompts.csv --ablate patch --out results"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser)
    parser.add_argument("--by", choices=("head", "position"), default="head", help="position: also at each token alone")


def run(args: argparse.Namespace) -> None:
    Job(args).run(lambda experiment: sweep(experiment, by=args.by))
