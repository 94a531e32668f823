"""What every analysis command does: check all that it can, load, run, and store."""

import argparse
import importlib
import shlex
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import jax
import numpy as np

from .. import _prompts
from .._engine import Options, precompile
from .._experiment import Experiment
from .._media import MediaStudy, reads_text
from .._model import baseline_on, experiment_on
from .._networks.description import ModelDescription
from .._networks.network import Network
from .._parts import parse_names
from .._prompts.data_set import study_of_data_set
from .._prompts.files import SUFFIXES
from .._prompts.request import Question, ReadOptions, Request
from .._prompts.steps import DataSteps
from .._prompts.study import Study
from .._report import save_run
from .._scores import Scores, analysis_named
from .._scores.data_set import data_set_found
from .._support.terminal import inert_line
from .._version import __version__
from .folder import claimed, keeping_progress
from .media import read_media, show_first_example
from .naming import run_name
from .steering import Contrast, holds_arrays, read_steering, steering_file

BUNDLED_PROMPTS = Path(_prompts.__file__).with_name("ioi.csv")

_SHOWN_TOKENS = 32


def question_of(args: argparse.Namespace) -> Question:
    """Check the flags that say what is gated and measured. A steering that prompts give has no arrays yet."""
    ablation = args.ablate
    if (given := steering_file(args)) is not None:
        kind, file = given
        ablation = read_steering(kind, file) if holds_arrays(file) else kind(1.0)
    return Question.checked(
        ablation=ablation,
        metric=args.metric,
        parts=args.parts,
        restore=args.restore,
        has_reference=args.reference is not None,
        chat=args.chat,
        chat_options=dict(args.chat_option),
        bos=args.bos,
        verbatim=args.verbatim,
    )


class Job:
    """One run of a command. It takes the steps of `Model.experiment`, and reads the weights just before the last.

    With `--keep-correct` it must read them sooner, since they decide the rows. So the rows are read only when they are
    first needed, and a command checks its names against `layout` before that.
    """

    def __init__(self, args: argparse.Namespace, also: object = None, generates: bool = False) -> None:
        """`also` is whatever else the numbers depend on, such as the contents of a file that `args` names."""
        self.args, self._also, self._generates = args, also, generates
        self._network: Network | None = None
        if args.distributed is not None:
            jax.distributed.initialize(*args.distributed)
        if args.prompts is None and Path(args.model).suffix.lower() in SUFFIXES:
            beginning = shlex.join(["headgate", args.name, "gpt2", args.model])
            raise ValueError(f"name the model before the prompts: {beginning}")

        reading = ReadOptions(
            args.columns, args.token_ids, args.prompt, args.encoding, args.skip_bad_rows, args.last_turn
        )
        steps = DataSteps.checked(args.shots, args.pair, args.keep_correct, args.sample, args.seed)
        self._reading = replace(reading, labels=args.labels, steps=steps)
        self._question, self._test_file = question_of(args), getattr(args, "test", None)
        self.description = ModelDescription(args.model, args.revision)
        self._contrast: Contrast | None = None
        self.layout = self.description.outline.layout_of_gates(self._question.selection)

    @cached_property
    def _rows(self) -> tuple[Study | MediaStudy, int]:
        """The study, and the number of the last row that is not from `--test`."""
        if reads_text(self.description):
            return self._read_prompts(self._question, self._reading, self._test_file)
        return read_media(self.args, self.description, self._question, self._reading, self._judge)

    @property
    def study(self) -> Study | MediaStudy:
        return self._rows[0]

    @cached_property
    def holdout(self) -> float | Sequence[int]:
        """The fraction of the examples to test on, or the indices of those from `--test`."""
        if not self._test_file:
            return getattr(self.args, "holdout", 0.0)
        study, last_to_fit = self._rows
        return [index for index, number in enumerate(study.row_numbers) if number > last_to_fit]

    @cached_property
    def request(self) -> str:
        """The run's name, which is equal for two commands only if they would give the same numbers."""
        study = self.study  # Reading the rows reads the contrast too.
        contrast = self._contrast and [side.samples for side in self._contrast.sides]
        return run_name(self.args, study, self._generates, contrast, self.holdout, self._also)

    @property
    def folder(self) -> Path:
        return Path(self.args.out or f"headgate-{self.args.name}-{self.request[:6]}").expanduser()

    def _read_prompts(self, question: Question, reading: ReadOptions, test_file: str | None) -> tuple[Study, int]:
        """Tokenise the prompts, and those of `--test`. Also return the number of the last row that is not of those."""
        args = self.args
        request = Request.read(args.prompts or BUNDLED_PROMPTS, question, reading, args.reference)
        last_to_fit = request.last_row_number
        if test_file:
            request = request.followed_by(test_file)
        if self._generates:
            request = request.without_positions()
        self._contrast = Contrast.read(args, self.description, request.question, reading)
        if self._contrast is not None:
            request = replace(request, question=replace(request.question, ablation=self._contrast.placeholder()))
        study = study_of_data_set(self.description, request, self._judge, last_to_fit if test_file else None)
        return study, last_to_fit

    def _judge(self, study: Study | MediaStudy) -> np.ndarray:
        """Find each row's metric with nothing changed, for `--keep-correct`. The weights are kept for the analysis."""
        args = self.args
        if self._network is None:
            self._network = self.description.load(args.dtype, args.shard, args.memory)
        return baseline_on(self._network, Options(args.memory, args.devices), study)

    def check_names(self, names: str | None) -> None:
        """Refuse an unknown name before the weights are read."""
        self.layout.indices([name.subject for name in parse_names(names or "")])

    def experiment(self, analyse: Callable[[Experiment], object]) -> Experiment:
        """Say how the first row was read, and load the model for `analyse`."""
        if jax.process_index() == 0:
            self._show_first_row()
        args = self.args
        options = Options(args.memory, args.devices, progress=True, resume=self.folder, run_name=self.request)
        study, network = self.study, self._network or self._load(analyse)
        if self._contrast is not None:
            study = study.with_steering(self._contrast.steering(network, Options(args.memory, args.devices)))
        return experiment_on(network, study, options)

    def _show_first_row(self) -> None:
        study, labels = self.study, self.description.outline.labels
        if isinstance(study, MediaStudy):
            show_first_example(study)
            return
        sample = study.samples[0]
        tokens = sample.to_continue.tokens if self._generates else sample.prompt.tokens
        more = "... " if len(tokens) > _SHOWN_TOKENS else ""
        pieces = [f"prompt {more}{study.spell(tokens)[-_SHOWN_TOKENS:]}"]
        for name, side in (("answer", sample.answers), ("wrong answer", sample.wrong_answers)):
            pieces += [f"{name} {[labels[ids[0]]] if labels else study.spell(ids)}" for ids in side]
        print(f"row {study.row_numbers[0]}:", ", ".join(pieces))
        for name, indices in study.names.indices.items():
            print(f"  {inert_line(name)} is token {indices[0]}, {study.spell(tokens)[indices[0]]!r}")

    def show_rows(self) -> None:
        """Say how the rows were drawn from a data set, for a command whose result is arrays and has no summary."""
        for name, text in data_set_found(self.study.settings):
            print(f"{name}: {text}")

    def drawn_rows(self) -> dict[str, np.ndarray]:
        """If the rows were drawn from a data set, return their numbers, for such a command to store with its arrays."""
        return {"rows": np.array(self.study.row_numbers)} if "data_set" in self.study.settings else {}

    def run(
        self,
        analyse: Callable[[Experiment], Scores],
        store: Callable[[Scores], None] = lambda _: None,
        replaced: Sequence[Path] = (),
        show: Callable[[Scores], str] = str,
    ) -> None:
        """Run an analysis, store it, and print it. `store` writes the command's own files, in place of `replaced`."""
        args, is_first = self.args, jax.process_index() == 0
        with claimed(self.folder, self.request, args.overwrite, [*replaced, *self._files_of_analysis()]):
            experiment = self.experiment(analyse)
            with keeping_progress(self.folder, self.request, args.overwrite):
                scores = analyse(experiment)
                origin = {"prompts": args.prompts or "bundled", "request": self.request, "version": __version__}
                if "steering" in scores.settings:
                    origin["steering_file"] = args.add or args.project_out
                scores = replace(scores, settings={**scores.settings, **origin})
                if is_first:
                    store(scores)
                    save_run(scores, self.folder, command=args.command, overwrite=True, experiment=experiment)
        if is_first:
            print(f"{show(scores)}\nwrote {self.folder / 'report.html'}")

    def _files_of_analysis(self) -> list[Path]:
        """List the files that only this command's analysis writes. A command has the name of its analysis."""
        analysis = analysis_named(self.args.name)
        names = list(analysis.extra_files(self.layout))
        if analysis.picture_name is not None:
            names.append(analysis.picture_name)
        return [self.folder / name for name in names]

    def _load(self, analyse: Callable[[Experiment], object]) -> Network:
        """Read the weights. Meanwhile, other threads compile the analysis and import what its report needs."""
        args = self.args
        shapes, options = self.description.shapes_only(args.dtype), Options(args.memory, args.devices)
        pool = ThreadPoolExecutor()
        try:
            precompiling = None
            # Programs for several devices are compiled as each meets them. The function supplier's trial runs need
            # real weights.
            if jax.device_count() == 1 and not self._generates and isinstance(self.study, Study):
                precompiling = pool.submit(
                    precompile, lambda: analyse(experiment_on(shapes, self.study, options)), pool
                )
            network = self.description.load(args.dtype, args.shard, args.memory)
            if precompiling is not None:
                precompiling.result()
            pool.submit(_import_for_report)
            return network
        finally:
            pool.shutdown(wait=False)


def _import_for_report() -> None:
    """Import ahead of time what the report needs. If this fails, the report's own import raises the error again."""
    # The report too reaches matplotlib through `plots`, so it waits for that module and never meets a half-made one.
    for name in ("scipy.special", "jax_headgate._scores.plots", "jax_headgate._report.page"):
        importlib.import_module(name)
