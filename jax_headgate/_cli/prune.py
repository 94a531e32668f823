"""The command `headgate prune`."""

import argparse
from pathlib import Path

from .._ablations.zero import ZERO
from .._analysis.pruning import least_important
from .._checkpoints.pruned import check_destination, model_files
from .._networks.description import ModelDescription
from .._networks.removal import REMOVABLE, Removal
from .._parts import Selection
from .._report import stored_files
from .._scores import Scores
from .folder import claimed
from .job import Job
from .options import add_common, add_holdout, positive
from .steering import steering_file

SUMMARY = "save a smaller model, without named heads and neurons or without its least important ones"
EXAMPLE = (
    "headgate prune gpt2 --heads 2.0,5.1 --out pruned\n  headgate prune gpt2 prompts.csv --fraction 0.4 --out pruned\n"
    "  headgate prune gpt2 prompts.csv --parts head,neuron --flops 0.6 --out pruned"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser, defaults=False)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--heads", help="the heads and neurons to remove, such as 2.0,5.1,neuron.3.17")
    which.add_argument("--fraction", type=float, help="the share of heads to remove, by their importance on PROMPTS")
    which.add_argument(
        "--flops", type=float, help="the share of the layers' arithmetic to keep; what stays is rescaled on PROMPTS"
    )
    parser.add_argument(
        "--rounds", type=positive, default=10, help="how often --fraction scores the heads (default: 10)"
    )
    parser.add_argument("--only", metavar="NAMES", help="remove none but these heads or neurons, such as '9.*'")
    add_holdout(parser)
    parser.add_argument("--full-size", action="store_true", help="zero them instead, so that transformers loads it")


def run(args: argparse.Namespace) -> None:
    _check_arguments(args)
    if args.heads is not None:
        _remove_named(args)
    else:
        _remove_least_important(args)


def _check_arguments(args: argparse.Namespace) -> None:
    is_named = args.heads is not None
    if (args.prompts is None) != is_named:
        flag = "--fraction" if args.flops is None else "--flops"
        raise ValueError(f"{flag} needs PROMPTS to score the heads on, and --heads takes none")
    if args.only is not None and is_named:
        raise ValueError("--only says what --fraction or --flops may remove, so it cannot go with --heads")
    if is_named and (args.shots or args.pair or args.keep_correct or args.sample or args.labels):
        raise ValueError("--heads takes no PROMPTS, so the flags that choose or change their rows would be ignored")
    if not set(Selection.parse(args.parts).parts) <= set(REMOVABLE):
        raise ValueError("prune removes heads and neurons, so --parts takes only head, neuron or both")
    if args.restore or args.reference:
        raise ValueError("a removed head gives zero, so prune takes no --restore or --reference")
    if steering_file(args) is not None:
        raise ValueError("a removed head gives zero, so prune takes no --add or --project-out")
    if args.ablate not in (None, ZERO.name):
        raise ValueError(f"a removed head gives zero, so prune cannot use --ablate {args.ablate}")


def _remove_named(args: argparse.Namespace) -> None:
    description, folder = ModelDescription(args.model, args.revision), Path(args.out).expanduser()
    check_destination(description.checkpoint, folder, empty=False)
    with claimed(folder, "", args.overwrite, model_files(folder)):
        _save(description, Removal(description.outline, args.heads), folder, args.full_size)
        # A report on the model that was here would now mislead.
        for name in stored_files(folder):
            (folder / name).unlink(missing_ok=True)


def _remove_least_important(args: argparse.Namespace) -> None:
    job, folder = Job(args), Path(args.out).expanduser()
    description = job.description
    # Both of these refuse a name before the weights are read: one that cannot be removed, and one with no gate.
    Removal(description.outline, args.only or "")
    job.check_names(args.only)
    check_destination(description.checkpoint, folder, empty=False)

    def save(scores: Scores) -> None:
        removal = Removal(description.outline, scores.heads, scores.details.get("scales"))
        _save(description, removal, folder, args.full_size)

    settings = {name: getattr(args, name) for name in ("fraction", "flops", "rounds", "seed", "only")}
    replaced = model_files(folder)
    if args.flops is not None:
        # This result is drawn as bars, and not as the curve that the job expects of the command.
        replaced.append(folder / "effects.png")
    job.run(lambda experiment: least_important(experiment, holdout=job.holdout, **settings), save, replaced)


def _save(description: ModelDescription, removal: Removal, folder: Path, full_size: bool) -> None:
    description.save_without(removal, folder, full_size)
    print(f"wrote {folder}, without {removal}")
