"""`headgate sweep`."""

import argparse
from dataclasses import replace

from .._analysis import sweep
from .._engine import Experiment
from .._scores import Scores
from .job import Job
from .options import add_common

SUMMARY = "ablate each head on its own, exactly"
EXAMPLE = "headgate sweep gpt2 prompts.csv --ablate patch --out results"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser)
    parser.add_argument("--by", choices=("head", "position"), default="head", help="position: also at each token alone")


def run(args: argparse.Namespace) -> None:
    job = Job(args)

    def analyse(experiment: Experiment) -> Scores:
        scores = sweep(experiment, by=args.by)
        if args.by == "head":
            return scores
        tokens = job.origin.pieces(job.study.samples[0].prompt.tokens)
        padded = [""] * (job.study.longest - len(tokens)) + tokens + [""] * (len(scores.labels) - job.study.longest)
        return replace(scores, details={"tokens": padded})

    job.run(analyse)
