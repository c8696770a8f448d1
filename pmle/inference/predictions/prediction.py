"""Predictions and marginal means, as quantities for `wald`, `profile` and `bootstrap`."""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from pmle.data.column import Column
from pmle.data.dataset import Dataset, as_dataset
from pmle.errors import DataError, ModelError
from pmle.fitting.estimation import Estimation
from pmle.inference.derived import Derivable, Derived
from pmle.inference.predictions import grid
from pmle.inference.predictions.columns import FittedColumns
from pmle.models.formula.design import Design
from pmle.models.formula.learning import require_numbers
from pmle.models.story.definition import StoryDefinition
from pmle.models.story.packed.inputs import row_count
from pmle.models.story.queries.predicted import Predicted, Predictor, effect_notes
from pmle.models.story.variables import Form
from pmle.numerics.arrays import Params

_MOST_PAIRED = 1000
"""The most predictions of which all pairs are taken."""


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(Derivable):
    """The result of `prediction`, to be given as the option `of`."""

    name: str
    data: Dataset | None
    at: dict[str, object]
    by: tuple[str, ...]
    effects: Literal["typical", "average"]
    paired: bool = False

    def pairs(self) -> Self:
        """Each of these predictions minus every later one, tested against 0."""
        if self.paired:
            raise ModelError("these are differences of pairs already")
        return dataclasses.replace(self, paired=True)

    def __repr__(self) -> str:
        return f"<prediction of {self.name!r}: give it to pmle.wald(fit, ...) for its values>"

    def derived(self, estimation: Estimation) -> Derived:
        """The predictions of this fit."""
        found, rows = self._in_rows(columns := FittedColumns(estimation))
        labels = rows.labels or list(map(str, range(len(found.low))))
        if rows.averages is not None:
            found = _combined(found, rows.averages)
        names = [_entry_names(self.name, label, found.axes) for label in labels]
        sums = None
        if self.paired:
            found, sums, names = _pairs(found, names)
        notes = (*rows.notes, *found.notes)
        if found.effects and estimation.binding.reml:
            notes += ("The df take the effects' own variance as known.",)
        return Derived(
            function=found.function,
            names=list(itertools.chain.from_iterable(names)),
            sums=sums,
            low=found.low.ravel(),
            high=found.high.ravel(),
            effects_spread=found.effects and found.effects[1].times_root(found.effects[0]),
            null=0.0 if self.paired else None,
            known=_variances_on_edge(columns),
            notes=notes,
        )

    def _in_rows(self, columns: FittedColumns) -> tuple[Predicted, grid.Rows]:
        """The prediction in each row, before any is averaged."""
        design, read = columns.design(self.name), columns.behind(self.name)
        if self.data is None:
            rows = grid.grid(columns, read, self.at, self.by)
        else:
            rows = grid.given_rows(columns, self.data, self.at, self.by)
        if design is not None:
            return _linear(columns.estimation, design, rows), rows
        predictor = _predictor(columns.estimation, self.name, rows)
        return predictor.mean(self.name, average=self.effects == "average"), rows


def prediction(
    name: str,
    data: object = None,
    *,
    at: Mapping[str, object] | None = None,
    by: str | Sequence[str] | None = None,
    effects: Literal["typical", "average"] = "typical",
) -> Prediction:
    """The mean of a draw in some rows, as a quantity for `wald`, `profile` or `bootstrap`.

    Args:
        name: a draw, or a `linear` for its value on the link scale. A draw that has labels gives
            each level's probability.
        data: the rows. By default they are a grid of every combination of the factors' levels and
            then of `at`'s values, the last varying fastest, with other numbers at their means. A
            named group keeps its own value of a column that is constant within groups.
        at: one or more values for some columns. Each row of `data` is taken at each of them.
        by: one or more columns. The predictions are averaged within their levels, with the
            fit's weights if `data` has their column.
        effects: what becomes of the random effects of a grouping that the rows do not give:
            "typical" keeps them at their prior's centre, and "average" integrates them out.

    Returns:
        A value for the option `of`. Its method `pairs()` gives another: each prediction minus every
        later one.

    >>> import pmle
    >>> @pmle.story({"rate": pmle.positive("site")})
    ... def faults(p, row):
    ...     row.draw("n", pmle.dist.Poisson(p["rate"][row.code("site")] * row["hours"]))
    >>> fit = pmle.fit(faults, {"site": ["a", "b"], "hours": [2.0, 4.0], "n": [4, 16]})
    >>> means = pmle.prediction("n", at={"hours": 10}, by="site")
    >>> found = pmle.wald(fit, means)
    >>> print(found.names, found.value.round(6), found.stderr.round(6))
    ['n[site=a]', 'n[site=b]'] [20. 40.] [10. 10.]
    >>> pmle.wald(fit, means.pairs()).value.round(6)
    array([-20.])
    """
    if not isinstance(name, str):
        raise ModelError(
            f"prediction takes the name of a draw or a linear, not {type(name).__name__}, as in "
            'pmle.wald(fit, pmle.prediction("y"))'
        )
    if not (at is None or isinstance(at, Mapping)):
        raise ModelError(f'at must be a dict of values, such as {{"dose": [1, 2]}}, not {at!r}')
    names = column_names(by)
    if effects not in ("typical", "average"):
        raise ModelError(f'effects must be "typical" or "average", not {effects!r}')
    if name in (at or ()) or name in names:
        raise ModelError(f"{name!r} is what is predicted, so it cannot be in at= or by=")
    rows = None if data is None else as_dataset(data)
    return Prediction(name, rows, copy.deepcopy(dict(at or {})), names, effects)


def column_names(by: str | Sequence[str] | None) -> tuple[str, ...]:
    """The option `by` as a tuple."""
    names = () if by is None else tuple(by) if isinstance(by, list | tuple) else (by,)
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ModelError("by must be the name of a column, or a list of distinct ones")
    return tuple(map(str, names))


def _predictor(estimation: Estimation, name: str, rows: grid.Rows) -> Predictor:
    model, layout = estimation.model, estimation.layout
    assert isinstance(model, StoryDefinition)
    trace, data, count = model.asked_about(name, rows.data)
    return Predictor(
        trace=trace,
        data=data,
        count=count,
        params=layout.tree(estimation.values),
        given=rows.groupings,
        known=functools.partial(estimation.effects, slopes=True),
    )


def _linear(estimation: Estimation, design: Design, rows: grid.Rows) -> Predicted:
    """A linear predictor. The effects of other groupings are 0, whether typical or on average."""
    data = estimation.model.conformed(rows.data)
    for column in map(data.__getitem__, design.columns):
        _require_readable(design, column)
    count = row_count(data, design.columns or data.names[:1]) if data.names else 1
    source, far = design.source(data), np.full(count, np.inf)
    own = [effect for effect in design.effects if effect.per in rows.groupings]
    others = [effect.latent for effect in design.effects if effect not in own]
    notes = effect_notes([effect.latent for effect in own], others, ())

    def fixed(params: Params) -> Array:
        return jnp.broadcast_to(design.value(params, source), count)

    if not own:
        return Predicted(fixed, -far, far, notes=notes)
    weights = [
        np.ones((count, 1)) * np.asarray(design.effect_columns(effect, source)) for effect in own
    ]
    predictor = _predictor(estimation, design.name, rows)
    random = predictor.weighted_sum([effect.latent for effect in own], np.hstack(weights))
    return random._replace(function=lambda p: fixed(p) + random.function(p), notes=notes)


def _require_readable(design: Design, column: Column) -> None:
    """Raise if a new row's column lacks a value, or is not of the kind that was fitted."""
    if (elements := design.knowledge.elements.get(column.name)) is not None:
        require_numbers(column)
    shape = (len(elements),) if elements else ()
    if column.sparse or Form.of(column).shape != shape:
        raise DataError(f"each row of column {column.name!r} must be dense, with shape {shape}")
    if column.missing is not None:
        cell = tuple(np.argwhere(column.missing)[0])
        raise DataError(f"{column.describe(cell)}, and {design.name!r} needs it")


def _variances_on_edge(columns: FittedColumns) -> np.ndarray:
    """The parameters of latents that are on a boundary. They count as known, as they do in lme4."""
    layout, trace = columns.estimation.layout, columns.trace
    of_latents = np.zeros(layout.count, bool)
    if trace is not None:
        latents = (v.name for v in trace.variables.values() if v.role == "latent" and v.coordinates)
        for name in (name for latent in latents for name in trace.parameters[latent]):
            of_latents[layout.blocks[name].scalars] = True
    return of_latents & columns.estimation.verdict.named(layout, "boundary")


def _entry_names(name: str, label: str, axes: Sequence[Sequence[object]]) -> list[str]:
    """The names of one prediction's entries, of which a vector or a labelled draw has several."""
    inner = (", ".join(filter(None, (label, *map(str, at)))) for at in itertools.product(*axes))
    return [f"{name}[{text}]" if text else name for text in inner]


def _combined(found: Predicted, weights: sparse.csr_array) -> Predicted:
    """Weighted sums of the rows. Their range is right only if no weight is negative."""
    shape, entries = (weights.shape[0], *found.low.shape[1:]), weights.tocoo()

    def function(params: Params) -> Array:
        values = found.function(params).reshape(len(found.low), -1)
        terms = entries.data[:, None] * values[entries.col]
        return jnp.zeros((shape[0], values.shape[1])).at[entries.row].add(terms).reshape(shape)

    flat = sparse.kron(weights, sparse.eye_array(math.prod(shape[1:])), format="csr")
    flat.eliminate_zeros()
    low, high = ((flat @ end.ravel()).reshape(shape) for end in (found.low, found.high))
    effects = found.effects and (flat @ found.effects[0], found.effects[1])
    return found._replace(function=function, low=low, high=high, effects=effects)


def _pairs(
    found: Predicted, names: list[list[str]]
) -> tuple[Predicted, Callable[[Params], Array], list[list[str]]]:
    """Each prediction minus every later one, the sums of those pairs, and their names."""
    if not 2 <= (count := len(names)) <= _MOST_PAIRED:
        raise ModelError(
            f"pairs() needs from 2 to {_MOST_PAIRED:,} predictions, not {count:,}: choose them "
            "with by= or at="
        )
    first, second = np.triu_indices(count, 1)
    each = sparse.eye_array(count, format="csr")
    sums = _combined(found._replace(effects=None), each[first] + each[second]).function
    found = _combined(found, each[first] - each[second])
    far = np.full(found.low.shape, np.inf)
    pairs = (zip(names[i], names[j], strict=True) for i, j in zip(first, second, strict=True))
    return found._replace(low=-far, high=far), sums, [list(map(" - ".join, pair)) for pair in pairs]
