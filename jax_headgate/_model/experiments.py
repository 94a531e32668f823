"""Join a study, which is made without weights, to a loaded network, so that it becomes an `Experiment`."""

import numpy as np

from .._chains.programs import under_a_transform
from .._engine import Dense, Devices, Options
from .._experiment import Experiment, experiment_of, running
from .._media import MediaSource, MediaStudy
from .._networks.network import Network
from .._packing.source import PromptSource
from .._prompts.study import Study


def experiment_on(network: Network, study: Study | MediaStudy, options: Options) -> Experiment:
    """Finish `Model.experiment`. This is the only step that needs the weights, so the command does the others first."""
    if options.memory is not None and not under_a_transform(network):
        network = study.model.within(network, options.memory)
    if isinstance(study, MediaStudy):
        return experiment_of(MediaSource.of(network, study), options)
    source = PromptSource.of(network, study)
    if study.ablation.takes_means:
        # Under a transform, the means are computed as part of the caller's program, and so on no devices of ours.
        devices = None if under_a_transform((network, study.given_tables)) else Devices(source, options)
        source = source.with_means(devices)
    return experiment_of(source, options)


def baseline_on(network: Network, options: Options, study: Study | MediaStudy) -> np.ndarray:
    """Run the unchanged model, within the memory and on the devices of `options`, and return each example's metric."""
    if under_a_transform(network):
        raise ValueError(
            "`keep_correct=True` cannot choose rows in jit, grad or vmap: make the experiment outside, and pass it in"
        )
    experiment = experiment_on(network, study, Options(options.memory, options.devices))
    with running(experiment) as runner:
        unchanged = Dense(runner.flat, np.ones((1, runner.layout.size, 1, 1), np.float32))
        return runner.evaluate(unchanged, label="").baseline
