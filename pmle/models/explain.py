"""Find the cell or the argument that makes a log-likelihood infinite or NaN.

Each `blame_` function looks for one kind of cause, and raises an error if it finds one. `bad` marks
the terms that are not finite.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike

from pmle.data.column import Column
from pmle.dist import Distribution, traits
from pmle.dist.base import check_arguments
from pmle.dist.guards import recording_uses
from pmle.errors import DataError, ModelError
from pmle.numerics.compiling import jit_for_few_runs

PARAMETER = object()
"""The tag of whatever depends on the parameters."""

_EXPECTED_COUNTS = (
    " To fit expected (Asimov) counts n, write the Poisson term n * jnp.log(mean) - mean yourself, "
    "with row.add in a story. Or give each as two rows, floor(n) and floor(n) + 1, with weights= "
    'that average to n and weighting="frequency".'
)


@dataclass(frozen=True)
class Use:
    """One call of `log_prob`, with the numbers that it saw."""

    family: Distribution
    x: np.ndarray


def with_uses(
    function: Callable[..., object], *arguments: object
) -> tuple[object, list[tuple[Distribution, ArrayLike]]]:
    """In JAX code, a function's result, and the family and value of each outermost `log_prob`."""
    with recording_uses() as uses:
        result = function(*arguments)
    # A call inside the user's own scan or vmap has values that cannot leave it.
    here = get_opaque_trace_state()
    outermost = [(family, x) for family, x, trace in uses if trace == here]
    return result, [(traits.as_result(family), x) for family, x in outermost]


def replay(function: Callable[..., object], *arguments: object) -> list[Use]:
    """Run the function and return its outermost calls of `log_prob`."""
    uses = jit_for_few_runs(lambda *arguments: with_uses(function, *arguments)[1])(*arguments)
    return [Use(family, np.asarray(x)) for family, x in uses]


def support_error(family: Distribution, where: str, value: ArrayLike = 0) -> DataError:
    """The error for a value that a family can never give."""
    hint = ""
    if traits.has_categories(family):
        hint = " Its outcomes count from 0: list other labels in levels=."
        hint += " A log_joint then reads them with .code(name)."
    elif family.discrete and np.all(np.greater_equal(value, 0)) and np.any(np.mod(value, 1) > 0):
        hint = _EXPECTED_COUNTS
    return DataError(
        f"{where}, which is outside the support of {type(family).__name__}: {family.support}.{hint}"
    )


def blame_uses(
    uses: Sequence[Use], columns: Sequence[Column], bad: np.ndarray, *, edges_only: bool
) -> None:
    """Raise for a value outside a family's support. With `edges_only`, for one on its open end."""
    for use in uses:
        family, x = use.family, use.x
        if traits.guards_itself(family) and traits.event_ndim(family):
            family = getattr(family, "emission", family)
        outside = ~np.asarray(family.support.contains(x))
        if edges_only:
            outside = outside & np.asarray(family.support.reaches(x))
        if not family.support.ndim:
            # A value that meets several families, as in a mixture, must be outside all of them.
            outside = outside & ~np.isnan(x)
            while outside.ndim > x.ndim:
                outside = outside.all(axis=0)
            shared = tuple(axis for axis, size in enumerate(x.shape) if size == 1)
            outside = outside.all(axis=shared, keepdims=True)
        else:
            outside = outside & ~np.isnan(x).any(axis=-1)
        for cell in map(tuple, np.argwhere(_in_rows(outside, bad))[:1]):
            raise support_error(family, _describe(x, cell, columns), x[cell])


def argument_error(family: Distribution) -> ModelError | None:
    """The error for a family whose arguments are out of range, if they are."""
    try:
        check_arguments(family)
    except ModelError as error:
        return ModelError(
            f"{error}. Declare the parameters so that they cannot leave that range "
            "(pmle.positive, pmle.unit_interval, pmle.simplex), or give an init inside it."
        )
    try:
        traits.check(family)
    except ModelError as error:
        return ModelError(f"{error}. If that is so only at the start, give the parameters an init.")
    return next(filter(None, map(argument_error, traits.components(family))), None)


def blame_arguments(uses: Sequence[Use]) -> None:
    """Raise for a family whose arguments are out of range."""
    for error in filter(None, (argument_error(use.family) for use in uses)):
        raise error


def _in_rows(cells: np.ndarray, bad: np.ndarray) -> np.ndarray:
    """The cells in rows whose term is bad, if terms and rows go together."""
    if bad.ndim and bad.any() and cells.shape[:1] == bad.shape:
        return cells & bad.reshape(bad.shape + (1,) * (cells.ndim - 1))
    return cells


def _describe(x: np.ndarray, cell: tuple[int, ...], columns: Sequence[Column]) -> str:
    """Say where a cell of x is: in the column that x equals, or else in a computed value."""
    for column in columns:
        values = column.values
        same = not column.sparse and values.size == x.size
        if same and np.array_equal(values.ravel(), x.ravel(), equal_nan=True):
            if len(cell) < x.ndim:
                return f"column {column.name!r}, row {(*cell, 0)[0]} is {x[cell]}"
            flat = np.ravel_multi_index(cell, x.shape) if cell else 0
            return column.describe(tuple(map(int, np.unravel_index(flat, values.shape))))
    read = ", ".join(repr(column.name) for column in columns)
    return f"row {(*cell, 0)[0]} of a value computed from {read} is {x[cell]}"


def blame_cells(columns: Sequence[Column], bad: np.ndarray) -> None:
    """Raise for a missing or infinite cell."""
    remedy = (
        "Drop or fill such rows, or write the model as a story, which sums over missing outcomes."
    )
    if not bad.any():
        remedy = (
            "The objective itself is finite, so a jnp.where probably skips that cell. But JAX "
            "differentiates both of its branches, in a scan too. Replace the cell first, as in "
            "safe = jnp.where(jnp.isfinite(y), y, 0.0), and compute with safe."
        )
    for column in columns:
        if column.sparse:
            rows, places = column.values.tocoo().coords
            cells = np.stack([rows, places], axis=1)[~np.isfinite(column.values.data)]
        else:
            cells = np.argwhere(_in_rows(~np.isfinite(column.values), bad))
        for cell in cells[:1]:
            raise DataError(
                f"{column.describe(tuple(map(int, cell)))}, and it reaches the objective or its "
                f"gradient. {remedy}"
            )


def blame_terms(name: str, terms: np.ndarray, bad: np.ndarray, columns: Sequence[Column]) -> None:
    """Raise for a term that is not finite, when nothing more exact is known."""
    if not bad.any():
        return
    row = int(np.argmax(bad))
    aligned = [c for c in columns if c.values.shape == terms.shape and terms.ndim and not c.sparse]
    cells = "; ".join(column.describe((row,)) for column in aligned[:6])
    what = f"term {row} of {name}" if terms.ndim else name
    raise DataError(
        f"{what} is {terms.ravel()[row]} at every start tried{f' ({cells})' if cells else ''}. "
        "Check that the model can give these data, or give an init at which it can."
    )
