"""The quantities that an interval can be asked for, and the table of results."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pmle.data.labels import describe_lookalikes
from pmle.errors import ModelError
from pmle.fitting.report import MOST_ROWS, Report, Reported, estimate_rows
from pmle.fitting.result import Fit
from pmle.models.tracing.checks import tracing
from pmle.numerics.compiling import jit
from pmle.params.declarations import map_named
from pmle.params.layout import leaves


class Quantity:
    """`of` as a flat vector: some of the parameters' scalars, or a function of the parameters."""

    def __init__(self, fit: Fit, of: Any) -> None:
        require_fit(fit)
        self.fit, self.layout = fit, fit._layout
        self.function: Callable[[Any], Any] | None = of if callable(of) else None
        layout = self.layout
        if self.function is not None:
            self.places = self._trace()
            return
        every = layout.tree(np.arange(layout.count))
        if of is None:
            self.places = every
        elif not isinstance(of, str):
            raise ModelError(f"of must be a parameter's name, a function of p, or None, not {of!r}")
        elif of in every and of not in layout.blocks:
            self.places = every[of]
        else:
            self.places = layout.locate(of, "of")
        self.index = np.concatenate(
            [np.zeros(0, int), *(np.ravel(own) for own in leaves(self.places).values())]
        )
        self.names = [layout.names[i] for i in self.index]
        self.low, self.high = layout.low[self.index], layout.high[self.index]
        position = np.zeros(layout.count, int)
        position[self.index] = np.arange(len(self.index))
        self.places = map_named(lambda _, own: position[own], self.places)

    def _trace(self) -> Any:
        called = getattr(self.function, "__name__", "<lambda>")
        with tracing(f"the quantity {called}"):
            shapes = jax.eval_shape(self._derived, self.fit._values)
        self.names, count = [], 0

        def place(name: str, leaf: Any) -> np.ndarray:
            nonlocal count
            stem = name or ("value" if called == "<lambda>" else called)
            self.names += [
                f"{stem}[{','.join(map(str, at))}]" if at else stem for at in np.ndindex(leaf.shape)
            ]
            count += leaf.size
            return np.arange(count - leaf.size, count).reshape(leaf.shape)

        places = map_named(place, shapes)
        self.low, self.high = np.full(count, -np.inf), np.full(count, np.inf)
        return places

    def _derived(self, values: Any) -> Any:
        assert self.function is not None
        return map_named(
            lambda _, leaf: jnp.asarray(leaf, float), self.function(self.layout.tree(values))
        )

    def flat(self, values: Any) -> Any:
        """The quantity, from the flat vector of all scalars."""
        if self.function is None:
            return values[..., self.index]
        return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(self._derived(values))])

    def at(self, values: np.ndarray) -> np.ndarray:
        """The quantity for each row of flat scalars."""
        return (
            self.flat(values)
            if self.function is None
            else np.array(jit(jax.vmap(self.flat))(values))
        )

    @functools.cached_property
    def value(self) -> np.ndarray:
        """The quantity at the estimates."""
        return self.at(self.fit._values[None])[0]

    def errors(self, spread: np.ndarray) -> np.ndarray:
        """Standard errors by the delta method; NaN where it involves a scalar that has none."""
        if self.function is None:
            return np.linalg.norm(spread[self.index], axis=1)
        differentiate = jax.jacfwd if len(self.names) >= self.layout.count else jax.jacrev
        slopes = np.where(
            self.layout.free, jax.jit(differentiate(self.flat))(self.fit._values), 0.0
        )
        lost = np.isnan(spread).any(axis=1)
        with np.errstate(invalid="ignore"):
            errors = np.linalg.norm(slopes[:, ~lost] @ spread[~lost], axis=1)
        return np.where((slopes[:, lost] != 0).any(axis=1), np.nan, errors)

    def columns(self, **flat: np.ndarray) -> dict[str, Any]:
        """The fields that every `Estimates` has."""
        return {"names": self.names, "_places": self.places, "_flat": {"value": self.value, **flat}}


def require_fit(fit: Any) -> None:
    """Refuse anything but a fit that has estimates."""
    if not isinstance(fit, Fit):
        raise ModelError(f"expected the result of pmle.fit, not {type(fit).__name__}")
    if fit.status == "failed":
        raise ModelError(f"this fit failed: {fit.findings[0].message}")


def require_maximum(fit: Fit, what: str) -> None:
    """Refuse a fit that has no highest value to measure from, or too many parameters."""
    if fit.status in ("unfinished", "unbounded"):
        raise ModelError(f"{what} needs a maximum to start from, but the fit is {fit.status}")
    if fit._verdict.root is None:
        raise ModelError(f"{what} refits with the Hessian, which this large model does not form")


def require_likelihood(fit: Fit, what: str) -> None:
    """Refuse a fit whose objective is only a pseudo-likelihood."""
    if fit._binding.sampling:
        raise ModelError(
            f'{what} needs a true likelihood, and a fit with weighting="sampling" has none. Use '
            "pmle.wald, or pmle.bootstrap with resampling."
        )


def cluster_notes(fit: Fit, cluster: Any) -> list[str]:
    """A note if some clusters' labels differ only in case or spaces."""
    if cluster is None:
        return []
    column = fit._joined.given.option(cluster, "cluster")  # type: ignore[attr-defined]
    told = describe_lookalikes(column.name, column.labels or ())
    return [told] if told else []


def check_level(level: float) -> None:
    """Refuse a level that is not a probability."""
    if not 0 < level < 1:
        raise ModelError(f"level must lie between 0 and 1, such as 0.95, not {level!r}")


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Estimates(Reported):
    """Values with standard errors and interval ends, each shaped like what was asked for."""

    names: list[str]
    """The flat name of each entry."""
    level: float
    method: str
    notes: Sequence[str] = ()
    """What to bear in mind about these intervals."""
    _places: Any
    _flat: dict[str, np.ndarray]

    def _shaped(self, flat: np.ndarray) -> Any:
        return map_named(lambda _, own: flat[..., own][()], self._places)

    @property
    def value(self) -> Any:
        """The estimates."""
        return self._shaped(self._flat["value"])

    @property
    def stderr(self) -> Any:
        """Their standard errors."""
        return self._shaped(self._flat["stderr"])

    @property
    def lower(self) -> Any:
        """The intervals' lower ends."""
        return self._shaped(self._flat["lower"])

    @property
    def upper(self) -> Any:
        """The intervals' upper ends."""
        return self._shaped(self._flat["upper"])

    def to_dict(self) -> dict[str, list[Any]]:
        """The columns `name`, `value`, `stderr`, `lower` and `upper`, for pandas or Polars."""
        return {"name": list(self.names)} | {name: own.tolist() for name, own in self._flat.items()}

    def _report(self) -> Report:
        percent = f"{100 * self.level:g}%"
        headers = ["quantity", "estimate", "std. error", f"{percent} lower", f"{percent} upper"]
        rest = [f"... and {len(self.names) - MOST_ROWS:,} more: see to_dict()."] * (
            len(self.names) > MOST_ROWS
        )
        return Report(
            self.method,
            headers,
            estimate_rows(self.names, *self._flat.values()),
            [*rest, *self.notes],
        )
