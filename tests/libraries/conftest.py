import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def as_libraries_expect():
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision("highest"),
    ):
        yield


def pytest_itemcollected(item):
    """The libraries lag behind JAX. Our own warnings stay errors."""
    item.add_marker(pytest.mark.filterwarnings("ignore", "error:::jax_headgate"))
