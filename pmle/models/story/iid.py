"""`pmle.iid`: each value is one draw from a family."""

import functools
import inspect
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from pmle import dist
from pmle.data.dataset import Dataset
from pmle.dist import support
from pmle.errors import DataError, ModelError, suggestion
from pmle.models.bound import Bound
from pmle.models.story.row import Row
from pmle.models.story.sketch import Sketch
from pmle.models.story.story import Story
from pmle.params import declarations

NAME = "x"
_SAMPLE = 10_000


class _Draw:
    """The story's function. A class, so that it pickles."""

    def __init__(self, family: type, known: dict[str, Any]) -> None:
        self.family, self.known, self.__name__ = family, known, family.__name__

    def __call__(self, p: dict[str, Any], row: Row) -> None:
        known = {name: row[v] if isinstance(v, str) else v for name, v in self.known.items()}
        row.draw(NAME, self.family(**p, **known))


class Iid(Story):
    """The story of `iid`, whose one column may have any name."""

    _function: _Draw

    def _read(self, data: Dataset, skipped: Collection[str] = ()) -> tuple[Sketch, Dataset]:
        """A table's one column is the draw, whatever its name."""
        covariates = [name for name in self._function.known.values() if isinstance(name, str)]
        others = [name for name in data.names if name not in covariates]
        if NAME not in data and not data.bare and others:
            if len(others) > 1:
                raise DataError(
                    f"iid fits one column, but the data have {others}: pass data[{others[0]!r}], "
                    "or a 2-D array for a family of vectors"
                )
            data = Dataset({NAME: data[others[0]], **{name: data[name] for name in covariates}})
        return super()._read(data, skipped)

    def _without(self, data: Dataset, names: Sequence[str]) -> Dataset:
        others = [n for n in data.names if n not in names or n in self._function.known.values()]
        return data if data.bare or NAME in data else Dataset({name: data[name] for name in others})

    def _bind(self, data: Dataset, weights: Any = None, missing: str = "error") -> Bound:
        if isinstance(weights, str):
            data, weights = self._without(data, [weights]), data[weights]
        return super()._bind(data, weights, missing)

    def _suggestion(self, data: Dataset) -> dict[str, Any]:
        column, rule = data[NAME], _STARTS.get(self._function.family)
        if rule is None or column.text or column.sparse:
            return {}
        x = column.values[:: 1 + len(column.values) // _SAMPLE]
        x = x[np.isfinite(x).all(axis=tuple(range(1, x.ndim)))].astype(float)
        if self._function.family in (dist.Uniform, dist.Pareto, dist.GeneralizedPareto):
            x = np.append(x, [np.nanmin(column.values), np.nanmax(column.values)])
        with np.errstate(all="ignore"):
            values = rule(x) if len(x) > 1 else {}
        return {n: v for n, v in values.items() if n in self._declarations and np.isfinite(v).all()}


def _robust(x: np.ndarray) -> dict[str, Any]:
    low, middle, high = np.percentile(x, [25, 50, 75])
    return {"loc": middle, "scale": (high - low) / 2 or x.std(), "df": 5.0}


def _moments(x: np.ndarray) -> dict[str, Any]:
    return {"loc": x.mean(), "scale": x.std()}


def _gamma(x: np.ndarray) -> dict[str, Any]:
    mean = x.mean()
    gap = np.log(mean) - np.log(x).mean()
    shape = (3 - gap + np.sqrt((gap - 3) ** 2 + 24 * gap)) / (12 * gap)
    return {"shape": shape, "scale": mean / shape}


def _weibull(x: np.ndarray) -> dict[str, Any]:
    logs = np.log(x)
    shape = math.pi / math.sqrt(6) / logs.std()
    return {"shape": shape, "scale": np.exp(logs.mean() + np.euler_gamma / shape)}


def _gumbel(x: np.ndarray) -> dict[str, Any]:
    return {"loc": x.mean() - 0.45 * x.std(), "scale": 0.78 * x.std()}


def _beta(x: np.ndarray) -> dict[str, Any]:
    total = x.mean() * (1 - x.mean()) / x.var() - 1
    return {"a": total * x.mean(), "b": total * (1 - x.mean())}


_STARTS: dict[type, Callable[[np.ndarray], dict[str, Any]]] = {
    dist.Normal: _moments,
    dist.Logistic: _robust,
    dist.Cauchy: _robust,
    dist.Laplace: _robust,
    dist.StudentT: _robust,
    dist.Gumbel: _gumbel,
    dist.GEV: _gumbel,
    dist.LogNormal: lambda x: _moments(np.log(x)),
    dist.Gamma: _gamma,
    dist.InverseGamma: lambda x: {
        "shape": _gamma(1 / x)["shape"],
        "scale": 1 / _gamma(1 / x)["scale"],
    },
    dist.Weibull: _weibull,
    dist.Beta: _beta,
    dist.Exponential: lambda x: {"rate": 1 / x.mean()},
    dist.Poisson: lambda x: {"rate": x.mean()},
    dist.Geometric: lambda x: {"prob": 1 / (1 + x.mean())},
    dist.NegativeBinomial: lambda x: {"rate": x.mean()},
    dist.Pareto: lambda x: {"minimum": 0.9 * x.min()},
    dist.Uniform: lambda x: {"low": x.min() - 0.1 * x.std(), "high": x.max() + 0.1 * x.std()},
    dist.GeneralizedPareto: lambda x: {"loc": x.min() - 0.1 * x.std(), "scale": x.std()},
    dist.MultivariateNormal: lambda x: {
        "loc": x.mean(axis=0),
        "cov": np.diag(np.atleast_1d(x.var(axis=0))),
    },
}


def _declaration(family: type, name: str, allowed: Any) -> Any:
    if isinstance(allowed, support.Covariances):
        return declarations.covariance(NAME)
    if isinstance(allowed, support.Simplex):
        return declarations.simplex(NAME)
    if allowed is None or allowed.discrete or isinstance(allowed, support.Increasing):
        raise ModelError(
            f"iid cannot estimate {family.__name__}'s {name}: pass {name}=, or write a story"
        )
    low = 0.0 if 0 < allowed.low < 1e-30 else allowed.low
    return declarations.interval(low, allowed.high, NAME if family._support_ndim else ())  # type: ignore[attr-defined]


def _make(family: Any, known: dict[str, Any]) -> Story:
    for name in known.keys() - family.ranges.keys():
        raise ModelError(
            f"{family.__name__} has no argument {name!r}. {suggestion(name, family.ranges)}"
        )
    # Keyword-only arguments are other ways to give the first ones, or are optional.
    signature = inspect.signature(family.__init__).parameters
    optional = {name for name, own in signature.items() if own.kind == own.KEYWORD_ONLY}
    replaced = (
        {name for name, own in signature.items() if own.default is None}
        if known.keys() & optional - {"n"}
        else set()
    )
    free = [name for name in family.ranges if name not in {*known, *optional, *replaced}]
    params = {name: _declaration(family, name, family.ranges[name]) for name in free}
    return Iid(_Draw(family, known), params, None, None)


@functools.lru_cache(maxsize=64)
def _shared(family: Any, known: tuple[tuple[str, Any], ...]) -> Story:
    return _make(family, dict(known))


def iid(family: Any, **known: Any) -> Story:
    """The story "each value is one draw from this family", its parameters named as the family's.

    The draw is called "x"; give it a bare array or a table of one column. A known argument is a
    value, or the name of a column. Starts come from the data.

    >>> import pmle
    >>> print(pmle.fit(iid(dist.Binomial, n=10), [2, 3, 4]).params["prob"].round(9))
    0.3
    """
    if dist.Distribution not in getattr(family, "__mro__", ()):
        raise ModelError(
            f"iid takes a family such as dist.Gamma, without arguments, not {family!r}"
        )
    if all(isinstance(value, int | float | str) for value in known.values()):
        return _shared(family, tuple(known.items()))  # so that calling it again compiles nothing
    return _make(family, known)
