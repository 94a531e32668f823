"""Parse the command line, set the process up, and turn faults into one line."""

import argparse
import atexit
import gc
import os
import shlex
import sqlite3
import sys
from collections.abc import Sequence
from typing import NoReturn

import jax

from .._support.interrupts import insistent_interrupts
from .._support.memory import is_out_of_memory
from .._support.terminal import inert_line, inert_lines
from .._version import __version__
from . import (
    ablate,
    attention,
    check,
    circuit,
    compare,
    direct,
    generate,
    heads,
    pairs,
    paths,
    prune,
    rank,
    record,
    report,
    shapley,
    sweep,
)
from .cache import use_compile_cache
from .flags import with_flags
from .options import refuse_repeats, with_numbers_attached
from .streams import guarded_streams, set_up_streams

_COMMANDS = (
    sweep,
    ablate,
    rank,
    pairs,
    shapley,
    paths,
    circuit,
    direct,
    attention,
    record,
    generate,
    prune,
    heads,
    compare,
    report,
    check,
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"headgate: error: {inert_line(message)} (see {self.prog} --help)\n")


def _parsers() -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(
        prog="headgate",
        description="Find out which attention heads a model needs.",
        epilog="example:\n  headgate sweep gpt2 prompts.csv --ablate patch",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(
            name,
            help=module.SUMMARY,
            description=module.SUMMARY,
            epilog=f"example:\n  {module.EXAMPLE}",
            formatter_class=parser.formatter_class,
            # An abbreviation that works today would break when a later flag shares it.
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run, name=name)
    return parser, commands.choices


def main(argv: Sequence[str] | None = None) -> int:
    with guarded_streams():
        return _run(_parse(list(sys.argv[1:] if argv is None else argv)))


def _parse(argv: list[str]) -> argparse.Namespace:
    parser, commands = _parsers()
    if argv and argv[0] in commands:
        # Parsed on its own, a command takes its flags before, between or after MODEL and PROMPTS.
        args = commands[argv[0]].parse_intermixed_args(with_numbers_attached(argv[1:]))
    else:
        args = parser.parse_args(argv)
    refuse_repeats(commands[args.name], argv)
    args.command = shlex.join(["headgate", *argv])
    return args


def _run(args: argparse.Namespace) -> int:
    """Run a command, and return its exit status. An error that no user could have caused keeps its traceback."""
    try:
        _set_up()
        with insistent_interrupts():
            args.run(args)
    except KeyboardInterrupt as error:
        _report("interrupted", error)
        return 130
    except sqlite3.Error as error:
        _report(f"error: cannot record progress in the output folder ({error}): is its disk full?", error)
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        _report(f"error: the device ran out of memory{_ways_to_save_memory(args)}", error)
    except MemoryError as error:
        # Once the numbers are stored, the budget is not what ran out.
        remedies = "" if hasattr(error, "__notes__") else _ways_to_save_memory(args)
        _report(f"error: {str(error) or 'out of memory' + remedies}", error)
    except (ValueError, OSError) as error:
        _report(f"error: {error}", error)
    else:
        return 0
    return 1


def _ways_to_save_memory(args: argparse.Namespace) -> str:
    """Name the flags that this command has, and that would help."""
    remedies = []
    if "memory" in args:
        remedies.append("set a lower --memory")
    if getattr(args, "dtype", None) == "float32":
        remedies.append("use --dtype bfloat16")
    return f": {', or '.join(remedies)}" if remedies else ""


def _report(message: str, error: BaseException) -> None:
    """Print one line, which ends with the error's notes on what has been kept."""
    text = "; ".join([with_flags(message), *getattr(error, "__notes__", ())])
    print("headgate:", *inert_lines(text).splitlines(), file=sys.stderr)


def _set_up() -> None:
    """Change the settings of the whole process, which the library itself never touches."""
    set_up_streams()
    # What has been imported lives until the end, so the collector need not search it again and again, or at exit.
    gc.freeze()
    atexit.register(gc.freeze)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    use_compile_cache()
