"""`Runner`: all that an analysis may ask of the engine."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager

import numpy as np

from .._digest import digest
from .._interrupts import insistent_interrupts
from .._stages import Source
from .._version import __version__
from .configs import Configs
from .context import Baselines, Context
from .crew import Crew
from .devices import Devices
from .evaluate import Effects, evaluate
from .gradients import Gradients
from .journal import Journal, journal_path
from .options import Options


class Runner:
    """Runs one analysis of one experiment. Where a method takes `examples`, `None` means all."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._baselines: Baselines | None = None
        self.layout = context.source.layout
        self.examples = context.source.examples
        self.positions = context.source.positions

    @classmethod
    @contextmanager
    def open(cls, source: Source, devices: Devices, options: Options) -> Iterator["Runner"]:
        path = None
        if options.resume is not None:
            path = journal_path(options.resume, options.run_name or digest(__version__, source.identity()).hex()[:12])
        with insistent_interrupts(), closing(Journal(path)) as journal:
            yield cls(Context(source, devices, Crew(devices), journal, options.progress))

    def evaluate(self, configs: Configs, examples: Sequence[int] | None = None, label: str = "ablating") -> Effects:
        """The exact effect of each configuration of gates. `label` titles the progress bar."""
        return evaluate(self._context, configs, self._listed(examples), label, self._baselines)

    def gradients(self, examples: Sequence[int] | None = None, by_example: bool = False) -> Gradients:
        """A function from gates to the metric and its gradient."""
        return Gradients(self._context, self._listed(examples), by_example)

    @contextmanager
    def reusing_baselines(self) -> Iterator[None]:
        """For a block that evaluates the same examples again and again. It keeps their baseline in memory."""
        self._baselines = Baselines()
        try:
            yield
        finally:
            self._baselines = None

    def progress(self, label: str, total: float) -> AbstractContextManager[Callable[[float], object]]:
        """A function that advances a progress bar, for an analysis with a loop of its own."""
        return self._context.progress(label, total)

    @property
    def settings(self) -> Mapping[str, object]:
        """How the experiment was set up, as JSON values."""
        return self._context.source.settings

    def count_devices(self) -> int:
        """How many have had work so far."""
        return self._context.crew.count_devices()

    def position_tokens(self) -> list[str] | None:
        """The first example's token at each position, if the experiment has any."""
        return self._context.source.position_tokens()

    def doubts(self, baseline: np.ndarray) -> list[str]:
        """Warnings about a model whose metric, with nothing changed, is `baseline`."""
        return self._context.source.doubts(baseline)

    def _listed(self, examples: Sequence[int] | None) -> list[int]:
        return list(range(len(self.examples)) if examples is None else examples)
