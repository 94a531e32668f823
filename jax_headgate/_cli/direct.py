"""The command `headgate direct`."""

import argparse

from .._analysis.direct import direct
from .job import Job
from .options import add_common

SUMMARY = "find what each head, and with --parts each MLP, adds straight to the logit difference"
EXAMPLE = "headgate direct gpt2 prompts.csv --parts head,mlp"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser)


def run(args: argparse.Namespace) -> None:
    Job(args).run(direct)
