"""The command `headgate compare`."""

import argparse
from dataclasses import replace
from pathlib import Path

from .._analysis.compare import compare
from .._analysis.compare_words import COMMANDS
from .._report import load_run, save_run, stored_command

SUMMARY = "compare two stored runs: the second's effects minus the first's"
EXAMPLE = "headgate compare zeroed patched --out difference"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs=2, help="a run's folder")
    parser.add_argument("--out", metavar="DIR", help="the folder to write (default: only print)")
    parser.add_argument("--overwrite", action="store_true", help="replace a different run in DIR")


def run(args: argparse.Namespace) -> None:
    scores = compare(*map(load_run, args.runs))
    if args.out is None:
        print(scores)
        return
    folder = Path(args.out).expanduser()
    if folder.exists() and any(folder.samefile(Path(run).expanduser()) for run in args.runs):
        raise ValueError(f"{folder} is one of the runs that are compared: choose another --out")
    commands = [stored_command(Path(run).expanduser()) for run in args.runs]
    scores = replace(scores, details={**scores.details, COMMANDS: commands})
    save_run(scores, folder, command=args.command, overwrite=args.overwrite)
    print(f"{scores}\nwrote {folder / 'report.html'}")
