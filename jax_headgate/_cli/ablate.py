"""`headgate ablate`."""

import argparse
from pathlib import Path

from .._analysis.ablate import ablate
from .._scores.graph_json import read_graph
from .job import Job
from .options import add_common

SUMMARY = "ablate some heads together, or all but some"
EXAMPLE = "headgate ablate gpt2 prompts.csv --heads 9.6,9.9"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--heads", help="the heads to ablate, such as 9.6,9.9")
    which.add_argument("--keep", metavar="HEADS", help="the only heads to leave alone")
    which.add_argument(
        "--graph", metavar="FILE", help="keep only the edges of a graph.json, and by default patch the rest"
    )
    parser.add_argument("--scale", type=float, default=0.0, help="the gate of the ablated heads (default: 0)")
    parser.add_argument("--faithfulness", action="store_true", help="also give (kept - none) / (all - none)")


def run(args: argparse.Namespace) -> None:
    if args.graph is not None:
        # These are what EAP-IG evaluates a graph with.
        args.parts = "edge" if args.parts == "head" else args.parts
        args.ablate = args.ablate or (None if args.reference else "patch")
    job = Job(args, also=args.graph and Path(args.graph).expanduser().read_bytes())
    job.check_names(args.heads or args.keep)
    if args.graph is not None:
        read_graph(args.graph, job.layout)  # Before the weights are read.
    settings = {name: getattr(args, name) for name in ("keep", "graph", "scale", "faithfulness")}
    job.run(lambda experiment: ablate(experiment, args.heads, **settings))
