"""`headgate heads`."""

import argparse

from .._description import ModelDescription
from .options import MODEL_HELP

SUMMARY = "list a model's stacks, layers and heads, without downloading its weights"
EXAMPLE = "headgate heads google-t5/t5-small"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")


def run(args: argparse.Namespace) -> None:
    layout = ModelDescription(args.model, args.revision).outline.layout
    stacks = dict.fromkeys(layer.stack for layer in layout.layers)
    print(layout)
    print(f"{len(layout.names)} heads in {len(layout)} layers; stacks:", ", ".join(stacks))
