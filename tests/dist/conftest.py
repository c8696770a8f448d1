import jax
import pytest


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        # These tests compile hundreds of programs and run each once, so skip XLA's slow passes.
        jax.config.update("jax_disable_most_optimizations", True)
        yield
        jax.config.update("jax_disable_most_optimizations", False)
