"""What every analysis command does: check all that it can, load, run, and store."""

import argparse
import importlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import jax

from .. import _prompts
from .._description import ModelDescription
from .._digest import digest
from .._engine import Options, rehearse
from .._experiment import Experiment
from .._layout import split_names
from .._model import experiment_on
from .._networks.network import Network
from .._prompts import Row, Wanted, read_rows
from .._prompts.files import SUFFIXES
from .._prompts.rows import Problems
from .._prompts.study import check_rows
from .._report import save_run
from .._scores import Scores
from .._version import __version__
from .folder import claimed, keeping_progress

BUNDLED_PROMPTS = Path(_prompts.__file__).with_name("ioi.csv")

# These say where a run happens or how its input was spelt, not what its numbers are.
_INCIDENTAL = {"out", "overwrite", "memory", "devices", "shard", "distributed", "command", "run"}
_INCIDENTAL |= {"model", "revision", "prompts", "test", "columns", "token_ids", "prompt", "encoding", "skip_bad_rows"}


class Job:
    """It does what `load_model` and `Model.experiment` do, but checks the prompts before it reads any weights."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        if args.distributed is not None:
            jax.distributed.initialize(*args.distributed)
        if args.prompts is None and Path(args.model).suffix.lower() in SUFFIXES:
            raise ValueError(f"name the model before the prompts: headgate {args.name} gpt2 {args.model}")
        rows, skipped = self._read(args.prompts or BUNDLED_PROMPTS)
        last_to_fit = max([rows[-1].number, *(number for number, _ in skipped)])
        if getattr(args, "test", None):
            tests, skipped_tests = self._read(args.test)
            rows += [replace(row, number=row.number + last_to_fit) for row in tests]
            skipped += [(number + last_to_fit, cause) for number, cause in skipped_tests]
        if not args.skip_bad_rows:
            check_rows(rows, args.ablate, args.metric)  # Before anything is downloaded.

        self.description = ModelDescription(args.model, args.revision)
        for name in split_names(getattr(args, "heads", None) or getattr(args, "keep", None) or ""):
            self.description.outline.layout.index(name.partition("@")[0])
        self.study = self.description.study(
            rows, args.ablate, args.metric, args.bos, args.verbatim, skipped if args.skip_bad_rows else None
        )
        self.holdout: float | Sequence[int] = getattr(args, "holdout", 0.0)
        """A fraction, or the indices of the rows from `--test`."""
        if getattr(args, "test", None):
            self.holdout = [index for index, number in enumerate(self.study.row_numbers) if number > last_to_fit]

        asked = sorted(item for item in vars(args).items() if item[0] not in _INCIDENTAL)
        model = self.description.checkpoint.identity()
        self.request = digest(__version__, asked, model, self.study.samples, self.holdout).hex()[:12]
        """The run's name: equal for two commands only if they would give the same numbers."""
        self.folder = Path(args.out or f"headgate-{args.name}-{self.request[:6]}").expanduser()

    def _read(self, path: str | Path) -> tuple[list[Row], Problems]:
        args = self.args
        return read_rows(
            path, Wanted.checked(args.columns, args.token_ids, args.prompt), args.encoding, args.skip_bad_rows
        )

    def run(
        self,
        analyse: Callable[[Experiment], Scores],
        store: Callable[[Scores], None] = lambda _: None,
        replaced: Sequence[Path] = (),
    ) -> None:
        """`store` writes files of the command's own, in place of `replaced`."""
        args, is_first = self.args, jax.process_index() == 0
        with claimed(self.folder, self.request, args.overwrite, replaced):
            if is_first:
                print(f"row {self.study.row_numbers[0]}:", self.description.show(self.study.samples[0]))
            network = self._load(analyse)
            options = Options(args.memory, args.devices, progress=True, resume=self.folder, run_name=self.request)
            with keeping_progress(self.folder, self.request):
                scores = analyse(experiment_on(network, self.study, options))
                origin = {"prompts": args.prompts or "bundled", "request": self.request, "version": __version__}
                scores = replace(scores, settings={**scores.settings, **origin})
                if is_first:
                    store(scores)
                    save_run(scores, self.folder, command=args.command, overwrite=True)
        # Last, so that a closed pipe cannot cost the files.
        if is_first:
            print(f"{scores}\nwrote {self.folder / 'report.html'}")

    def _load(self, analyse: Callable[[Experiment], Scores]) -> Network:
        """Read the weights. Meanwhile, other threads compile the analysis and import what its report needs."""
        args = self.args
        hollow, options = self.description.hollow(args.dtype), Options(args.memory, args.devices)
        pool = ThreadPoolExecutor()
        try:
            rehearsal = None
            # Programs for several devices are compiled as each meets them.
            if jax.device_count() == 1:
                rehearsal = pool.submit(rehearse, lambda: analyse(experiment_on(hollow, self.study, options)), pool)
            network = self.description.load(args.dtype, args.shard, args.memory)
            if rehearsal is not None:
                rehearsal.result()
            for name in ("jax_headgate._scores.plots", "scipy.special"):
                pool.submit(importlib.import_module, name)
            return network
        finally:
            pool.shutdown(wait=False)
