import jax
import pytest


@pytest.fixture(autouse=True)
def float32_products():
    """The references here are plain JAX, which a GPU would compute in lower precision."""
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(autouse=True, scope="module")
def few_programs():
    """These tests compile thousands of programs with plain `jit`, and JAX would keep them all."""
    yield
    jax.clear_caches()
