"""The command `headgate paths`."""

import argparse

from .._analysis.paths import paths
from .._parts import EDGES, parse_names
from .job import Job
from .options import add_common
from .steering import steering_file

SUMMARY = "find each sender's effect through some receivers: path patching"
EXAMPLE = "headgate paths gpt2 prompts.csv --ablate patch --into q.9.6,q.9.9,q.10.0"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser)
    parser.add_argument("--into", required=True, metavar="RECEIVERS", help="such as out, mlp.9 or q.9.6,q.9.9")


def run(args: argparse.Namespace) -> None:
    if steering_file(args) is not None:
        [args.parts] = EDGES.names  # The arrays are those of the senders.
    job = Job(args)
    edges = job.description.outline.edge_layout()
    for name in parse_names(args.into):
        edges.receivers_like(name.subject)
    job.run(lambda experiment: paths(experiment, args.into))
