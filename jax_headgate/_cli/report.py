"""The command `headgate report`."""

import argparse
from pathlib import Path

from .._report import redraw

SUMMARY = "draw a stored run's page and plot again, without the model"
EXAMPLE = "headgate report results"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a run's folder, from this release or an earlier one")


def run(args: argparse.Namespace) -> None:
    folder = Path(args.folder).expanduser()
    redraw(folder)
    print(f"wrote {folder / 'report.html'}")
