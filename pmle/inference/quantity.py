"""What an interval is asked for: some of the parameters, or a function of them."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from pmle.errors import ModelError
from pmle.fitting.estimation import Estimation
from pmle.models.tracing.checks import tracing
from pmle.models.tracing.operators import careful_operators
from pmle.numerics.arrays import EitherArray, Params, PyTree
from pmle.numerics.compiling import jit
from pmle.params.declarations import map_named
from pmle.params.layout import leaves

Of = str | Callable[[Params], PyTree] | None
"""The option `of`: a parameter's name, a JAX function of the parameters, or None for them all."""

_NO_SLOPE = 1e-6
"""A delta-method error below this share of the change over two standard errors says nothing."""
_ROUNDING = 1e-12
"""A quantity that changes by less than this share of its value is constant."""


class Quantity:
    """The option `of` as a flat vector."""

    names: list[str]
    low: np.ndarray
    high: np.ndarray
    places: PyTree
    """Shaped like what was asked for, with each entry's position in the flat vector."""

    def __init__(self, estimation: Estimation, of: Of) -> None:
        self.estimation, self.layout = estimation, estimation.layout
        self.function = of if callable(of) else None
        if callable(of):
            self._derive(getattr(of, "__name__", "<lambda>"))
        else:
            self._select(of)

    def _select(self, name: str | None) -> None:
        layout = self.layout
        chosen: PyTree = layout.tree(np.arange(layout.count))
        if name is not None:
            if not isinstance(name, str):
                raise ModelError(
                    f"of must be a parameter's name, a function of p, or None, not {name!r}"
                )
            is_branch = name in chosen and name not in layout.blocks
            chosen = chosen[name] if is_branch else layout.locate(name, "of")
        self.index = np.concatenate([np.zeros(0, int), *map(np.ravel, leaves(chosen).values())])
        self.names = [layout.names[i] for i in self.index]
        self.low, self.high = layout.low[self.index], layout.high[self.index]
        position = np.zeros(layout.count, int)
        position[self.index] = np.arange(len(self.index))
        self.places = map_named(lambda _, scalars: position[scalars], chosen)

    def _derive(self, called: str) -> None:
        with tracing(f"the quantity {called}"):
            shapes = jax.eval_shape(self._derived, self.estimation.values)
        self.names = []

        def place(name: str, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
            stem, first = name or ("value" if called == "<lambda>" else called), len(self.names)
            self.names += [
                f"{stem}[{','.join(map(str, at))}]" if at else stem for at in np.ndindex(leaf.shape)
            ]
            return np.arange(first, len(self.names)).reshape(leaf.shape)

        self.places = map_named(place, shapes)
        self.index = np.arange(len(self.names))
        self.low, self.high = np.full(len(self.names), -np.inf), np.full(len(self.names), np.inf)

    def _derived(self, values: EitherArray) -> PyTree:
        assert self.function is not None
        params = self.layout.tree(values)
        with careful_operators():
            result = self.function(params)
        return map_named(lambda _, leaf: jnp.asarray(leaf, float), result)

    def flat(self, values: EitherArray) -> EitherArray:
        """The quantity, from the flat vector of all scalars."""
        if self.function is None:
            return values[..., self.index]
        return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(self._derived(values))])

    def at(self, values: np.ndarray) -> np.ndarray:
        """The quantity for each row of flat scalars."""
        for_rows = self.flat if self.function is None else jit(jax.vmap(self.flat))
        return np.array(for_rows(values))

    @functools.cached_property
    def value(self) -> np.ndarray:
        """The quantity at the estimates."""
        return self.at(self.estimation.values[None])[0]

    @functools.cached_property
    def neighbours(self) -> tuple[np.ndarray, np.ndarray]:
        """Coordinates two standard errors away along each axis, and the quantity's change there."""
        z, moves = self.estimation.verdict.z, 2 * np.nan_to_num(self.estimation.root()).T
        points = np.vstack([z, z + moves, z - moves])
        with np.errstate(invalid="ignore", over="ignore"):
            values = self.at(self.layout.values(points))
            return points, np.nan_to_num(values - values[0], nan=0.0, posinf=0.0, neginf=0.0)

    def lacks_slope(self, errors: np.ndarray) -> np.ndarray:
        """Which entries vary with the parameters, but are on a step or at a turning point."""
        if self.function is None:
            return np.zeros(len(errors), bool)
        change = np.abs(self.neighbours[1]).max(axis=0)
        return (errors < _NO_SLOPE * change) & (change > _ROUNDING * np.abs(self.value))

    def errors(self, spread: np.ndarray) -> np.ndarray:
        """Standard errors by the delta method; NaN where it involves a scalar that has none.

        The columns of `spread` have the covariance of the flat scalars as their outer product.
        """
        if self.function is None:
            return np.linalg.norm(spread[self.index], axis=1)
        differentiate = jax.jacfwd if len(self.names) >= self.layout.count else jax.jacrev
        jacobian = jax.jit(differentiate(self.flat))(self.estimation.values)
        slopes, lost = np.where(self.layout.free, jacobian, 0.0), np.isnan(spread).any(axis=1)
        with np.errstate(invalid="ignore"):
            errors = np.linalg.norm(slopes[:, ~lost] @ spread[~lost], axis=1)
        return np.where((slopes[:, lost] != 0).any(axis=1), np.nan, errors)
