"""`maximize` for a model that JAX cannot trace: an ordinary refit, by way of a host callback."""

from collections.abc import Mapping
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.data.binding import Binding
from pmle.data.dataset import BARE
from pmle.data.nesting import flattened
from pmle.data.stand_in import is_traced
from pmle.errors import DataError, ModelError
from pmle.fitting.evaluate.objective import ModelObjective
from pmle.fitting.solve import refit
from pmle.models.bind import bind
from pmle.models.definition import Definition
from pmle.models.hosts import Hosts
from pmle.numerics.compiling import call_host
from pmle.numerics.settings import pmle_settings


def maximum_on_host(model: Definition, arrays: object, start: Array) -> tuple[Array, Array, Array]:
    """The coordinates and the log-likelihood at the end of a climb, and whether it is regular."""
    is_dict = isinstance(arrays, Mapping)
    columns = flattened(arrays) if isinstance(arrays, Mapping) else {BARE: arrays}
    names = [name for name, column in columns.items() if is_traced(column)]
    traced = [jnp.asarray(columns.pop(name)) for name in names]
    failure = np.full(len(start), np.nan), np.float64(np.nan), np.False_

    @pmle_settings()
    def solve(start: Array, *values: Array) -> tuple[np.ndarray, np.float64, np.bool_]:
        data, z = columns | dict(zip(names, map(np.array, values), strict=True)), np.array(start)
        if np.isnan(z).any():
            return failure
        try:
            problem = bind(model, data if is_dict else data[BARE], Binding(), Hosts())
            verdict = refit(problem, z)
        except (DataError, ModelError):
            return failure
        log_likelihood = -verdict.value - ModelObjective(problem).log_prior(verdict.z)
        return verdict.z, np.float64(log_likelihood), np.bool_(verdict.status == "regular")

    @jax.custom_jvp
    def on_host(start: Array, *values: Array) -> tuple[Array, Array, Array]:
        return call_host(solve, failure, start, *values)

    @on_host.defjvp
    def _(*_: object) -> NoReturn:
        raise ModelError(
            f"maximize has no derivatives for {model.name}, whose smooths or sparse latents are "
            "integrated out on the host"
        )

    return on_host(jax.lax.stop_gradient(start), *traced)
