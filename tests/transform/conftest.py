import jax
import pytest


@pytest.fixture(autouse=True)
def float32_products():
    """The references here are plain JAX, which a GPU would compute in lower precision."""
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(autouse=True, scope="module")
def quick_compilation():
    """These models are so small that compiling them is all of the cost."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()
