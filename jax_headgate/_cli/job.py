"""What every analysis command does: check all that it can, load, run with a journal, and store."""

import argparse
import importlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .. import _prompts
from .._analysis.results import standard_error
from .._engine import Experiment, Options, rehearse
from .._engine.journal import digest
from .._models import Model, Origin
from .._models.study import Study, check_rows
from .._prompts import read_prompts
from .._report import save_run
from .._scores import Scores
from .._version import __version__
from .folder import check_folder, progress

BUNDLED_PROMPTS = Path(_prompts.__file__).with_name("ioi.csv")

# These say where a run happens or how its input was spelt, not what its numbers are.
_INCIDENTAL = {
    "out",
    "overwrite",
    "memory",
    "devices",
    "shard",
    "distributed",
    "command",
    "run",
    "prompts",
    "test",
}


class Job:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        if args.distributed is not None:
            jax.distributed.initialize(*args.distributed)
        if args.prompts is None and Path(args.model).suffix.lower() in (".csv", ".tsv", ".json", ".jsonl"):
            raise ValueError(f"name the model before the prompts: headgate {args.name} gpt2 {args.model}")
        rows = self._read(args.prompts or BUNDLED_PROMPTS)
        self.holdout: Any = getattr(args, "holdout", None)
        """A fraction, or the indices of the rows from `--test`."""
        if getattr(args, "test", None):
            tests = [replace(row, number=row.number + len(rows)) for row in self._read(args.test)]
            self.holdout, rows = range(len(rows), len(rows) + len(tests)), rows + tests
        check_rows(rows, args.ablate, args.metric)

        self.origin = Origin(args.model, args.revision)
        for names in (getattr(args, "heads", None), getattr(args, "keep", None)):
            self.origin.outline.layout.indices(names or "")
        self.study = self.origin.study(rows, args.ablate, args.metric, args.bos, args.verbatim)
        asked = sorted(item for item in vars(args).items() if item[0] not in _INCIDENTAL)
        model = self.origin.checkpoint.identity()
        self.request = digest(__version__, asked, model, self.study.samples, self.holdout).hex()[:12]
        self.folder = Path(args.out or f"headgate-{args.name}-{self.request[:6]}").expanduser()

    def _read(self, path: Any) -> list[_prompts.Row]:
        return read_prompts(path, columns=self.args.columns, token_ids=self.args.token_ids)

    def run(
        self,
        analyse: Callable[[Experiment], Scores],
        store: Callable[[Scores], None] = lambda _: None,
        replaced: Sequence[Path] = (),
    ) -> None:
        """`store` writes files of the command's own, in place of `replaced`."""
        args, first = self.args, jax.process_index() == 0
        check_folder(self.folder, self.request, args.overwrite, replaced)
        if first:
            print("row 1:", self.origin.show(self.study.samples[0]))
        model = self._load(analyse)
        self.study.settings.update(prompts=args.prompts or "bundled", request=self.request, version=__version__)
        with progress(self.folder, self.request) as journal:
            experiment = model._experiment(self.study, Options(args.memory, args.devices, progress=True))
            experiment._runtime.journal = journal
            scores = analyse(experiment)
            warnings = [*scores.details.get("warnings", ()), *_not_doing_task(self.study, scores)]
            scores = replace(scores, details={**scores.details, "warnings": warnings})
            if first:
                store(scores)
                save_run(scores, self.folder, command=args.command, overwrite=True)
        # Last, so that a closed pipe cannot cost the files.
        if first:
            print(f"{scores}\nwrote {self.folder / 'report.html'}")

    def _load(self, analyse: Callable[[Experiment], Scores]) -> Model:
        """Read the weights. Meanwhile, other threads compile the analysis and import what its report needs."""
        args = self.args
        hollow = self.origin.hollow(args.dtype)
        options = Options(args.memory, args.devices)
        pool = ThreadPoolExecutor()
        try:
            rehearsal = None
            # Programs for several devices are compiled as each meets them.
            if jax.device_count() == 1:
                rehearsal = pool.submit(rehearse, lambda: analyse(hollow._experiment(self.study, options)), pool)
            model = self.origin.load(args.dtype, args.shard, args.memory)
            if rehearsal is not None:
                rehearsal.result()
            for name in ("jax_headgate._scores.plots", "scipy.special"):
                pool.submit(importlib.import_module, name)
            return model
        finally:
            pool.shutdown(wait=False)


def _not_doing_task(study: Study, scores: Scores) -> list[str]:
    """A warning if the unchanged model does not prefer the answers."""
    values, compared = scores.baseline_per_example, bool(study.samples[0].wrong_answers)
    if study.kind == "accuracy" and scores.baseline <= (0.5 if compared else 0.1):
        reason = f"its accuracy is {scores.baseline:.0%}"
    elif study.kind == "logprob" and compared and scores.baseline <= 2 * np.nan_to_num(standard_error(values)):
        reason = (
            f"it does not clearly prefer the right answer (it does on {(values > 0).sum()} of {len(values)} prompts)"
        )
    elif study.kind == "logprob" and not compared:
        chance = np.exp(scores.baseline / np.mean([len(sample.answers[0]) for sample in study.samples]))
        if not chance < (1 / 2 if study.task == "classifier" else 1 / 100):
            return []
        reason = f"it gives an answer's token a probability of about {chance:.2g}"
    else:
        return []
    return [f"the model may not do this task: {reason}, so head effects may explain nothing"]
