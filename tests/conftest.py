import os
from functools import cache

# Before JAX and Keras are imported.
os.environ["KERAS_BACKEND"] = "jax"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest
import tiny
from hypothesis import settings

import jax_headgate

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

settings.register_profile("quick", deadline=None, derandomize=True, max_examples=25, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--every-head", action="store_true", help="check all heads of real models, not a sample")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a tiny checkpoint, by its name in `data/tiny`."""

    @cache
    def make(name):
        stored = tiny.stored(name)
        return tiny.write(tmp_path_factory.mktemp(name), stored["config"], stored["shapes"])

    return make


@pytest.fixture(scope="session")
def tiny_model(checkpoint):
    return cache(lambda name="gpt2": jax_headgate.load_model(checkpoint(name)))


@pytest.fixture(scope="session")
def hub_model():
    """Loads a real model. Only a missing network skips the test."""

    def load(name):
        try:
            return jax_headgate.load_model(name)
        except ConnectionError as error:
            pytest.skip(f"offline: {error}")

    return load


@pytest.fixture
def compilations():
    """A list that gains an entry for each program compiled."""
    seen = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
