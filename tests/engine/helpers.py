"""Ways into the engine that the public API does not have."""

from dataclasses import replace

from jax_headgate._experiment import running


def chains(experiment, **kinds):
    request = experiment._devices.request(range(len(experiment.examples)))
    return experiment._source.chains(replace(request, **kinds))


def gradients(experiment, examples=None, by_example=False):
    """Only for an experiment that keeps no progress."""
    with running(experiment) as runner:
        return runner.gradients(examples, by_example)
