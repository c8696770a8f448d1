"""Joint Wald tests: of any quantity, and of each term of a formula."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse

from pmle.errors import DataError, ModelError, listing, suggestion
from pmle.fitting.estimation import Estimation
from pmle.fitting.record import Fit
from pmle.fitting.report import Report, Reported, df_text, number, p_value_text
from pmle.fitting.smoothness import smoothness
from pmle.inference.multiplicity import joint_p_value
from pmle.inference.quantity import Null, Of, Quantity
from pmle.inference.requirements import require_estimates
from pmle.inference.robust import Covariance, chosen_covariance
from pmle.models.formula.aliasing import reordered
from pmle.models.formula.contrasts import Term
from pmle.models.formula.design import Design, find_design
from pmle.numerics.settings import pmle_settings

_RANK_TOLERANCE = 1e-11
"""Among rows of length 1, a singular value below this is rounding error."""
_CONSISTENT = 1e-6
"""As a share. Redundant entries may depart this far from what the others imply."""
_COLUMNS = ("statistic", "df", "denominator_df", "p_value")


@dataclass(frozen=True, repr=False)
class WaldTest(Reported):
    """The result of `wald_test`."""

    statistic: float
    """F after REML, and otherwise chi-squared."""
    df: float
    """A whole number, except in the test of a smooth."""
    denominator_df: float
    """Satterthwaite's after REML. Otherwise it is infinite."""
    p_value: float
    method: str = ""
    notes: tuple[str, ...] = ()
    _is_f: bool = False

    def to_dict(self) -> dict[str, list[Any]]:
        """One row, ready for pandas or Polars."""
        return {name: [getattr(self, name)] for name in _COLUMNS}

    def _cells(self) -> dict[str, str]:
        cells = {
            "F" if self._is_f else "chi-squared": number(self.statistic),
            "df": f"{self.df:.4g}",
        }
        if self._is_f:
            cells["denominator df"] = df_text(self.denominator_df)
        return cells | {"p-value": p_value_text(self.p_value)}

    def _report(self) -> Report:
        cells = self._cells()
        return Report(self.method, list(cells), [list(cells.values())], self.notes)


@dataclass(frozen=True, repr=False)
class Anova(Reported):
    """The result of `anova`. Index it by a column's name."""

    _tests: dict[str, WaldTest]
    method: str
    notes: tuple[str, ...]

    def __getitem__(self, column: str) -> list[Any]:
        if column not in (columns := self.to_dict()):
            raise KeyError(f"the table has no column {column!r}. {suggestion(column, columns)}")
        return columns[column]

    def to_dict(self) -> dict[str, list[Any]]:
        """One row a term, ready for pandas or Polars."""
        columns = {name: [getattr(t, name) for t in self._tests.values()] for name in _COLUMNS}
        return {"term": list(self._tests)} | columns

    def _report(self) -> Report:
        cells = {term: test._cells() for term, test in self._tests.items()}
        rows = [[term, *row.values()] for term, row in cells.items()]
        return Report(self.method, ["term", *next(iter(cells.values()))], rows, self.notes)


def wald_test(
    fit: Fit, of: Of, *, null: Null = 0.0, robust: bool = False, cluster: object = None
) -> WaldTest:
    """Test that all the entries of a quantity equal their nulls at once.

    Entries that others imply, as among all pairs of means, count only once.

    Args:
        fit: the result of `pmle.fit`.
        of: a parameter's name, a JAX function of `p`, or a prediction.
        null: one value for all the entries, or values shaped like them.
        robust: whether to use sandwich errors.
        cluster: a column's name or an array, by which the sandwich sums the scores.

    Returns:
        The `statistic`, its `df` and `denominator_df`, and the `p_value`. The statistic is
        chi-squared, or F after REML.

    >>> import pmle
    >>> test = pmle.wald_test(pmle.fit(pmle.iid(pmle.dist.Poisson), [1, 2, 6, 7]), "rate", null=2)
    >>> round(test.statistic, 6), test.df, round(test.p_value, 4)
    (4.0, 1, 0.0455)
    """
    estimation = require_estimates(fit)
    with pmle_settings():
        quantity = Quantity(estimation, of)
        nulls = quantity.nulls(null)
        covariance, root = chosen_covariance(estimation, robust, cluster), quantity.curvature_root
        lacks_slope = quantity.lacks_slope(errors := quantity.errors())
    names, tested = np.array(quantity.names), ~np.isnan(nulls) & ~quantity.aliased
    if not (tested & ((errors != 0) | lacks_slope)).any():
        raise ModelError("there is nothing to test: no entry has a null and can be estimated")
    if (on_edge := tested & quantity.is_edge(nulls)).any():
        raise ModelError(
            f"the null is on the edge of the range of {listing(names[on_edge])}, where a Wald test "
            "fails: use pmle.lr_test, or give another null"
        )
    if lacks_slope[tested].any():
        raise ModelError(
            f"{listing(names[tested & lacks_slope])} has no slope at the estimates, so the delta "
            "method gives no test"
        )
    notes = [*covariance.notes, *quantity.notes]
    if quantity.aliased.any():
        notes.append(f"Left out, as a column is aliased: {listing(names[quantity.aliased])}.")
    if quantity.effects_spread is not None:
        root, covariance = _with_effects(root, quantity.dense_effects_spread(), covariance)
    if (lost := tested & np.isnan(root).any(axis=1)).any():
        notes.append(f"There is no test, as {listing(names[lost])} has no standard error.")
    test = _joint_test(estimation, (quantity.value - nulls)[tested], root[tested], covariance)
    return dataclasses.replace(test, method=f"Wald test{covariance.phrase}", notes=tuple(notes))


def _with_effects(
    root: np.ndarray, of_effects: np.ndarray, covariance: Covariance
) -> tuple[np.ndarray, Covariance]:
    """The root with more columns for the effects' own errors, which no sandwich changes."""
    if covariance.factor is not None:
        factor = scipy.linalg.block_diag(covariance.factor, np.eye(of_effects.shape[1]))
        covariance = covariance._replace(factor=factor)
    return np.hstack([root, of_effects]), covariance


def anova(
    fit: Fit, name: str | None = None, *, robust: bool = False, cluster: object = None
) -> Anova:
    """Type II Wald tests: each term of a formula, after all those that do not contain it.

    A smooth is tested whole, with its straight part, against being 0 everywhere.

    Args:
        fit: the result of `pmle.fit`.
        name: a `linear`'s name. By default all are tested, and if several have terms, each term
            follows its own one's name, as in "zero.mined".
        robust: whether to use sandwich errors.
        cluster: a column's name or an array, by which the sandwich sums the scores.

    Returns:
        A table with the columns `term`, `statistic`, `df`, `denominator_df` and `p_value`. The
        statistic is chi-squared, or F after REML.

    >>> import pmle
    >>> plants = {"soil": ["clay", "clay", "loam", "loam"], "height": [1.0, 3.0, 6.0, 8.0]}
    >>> model = pmle.regression(pmle.dist.Normal, "height", loc="~ soil")
    >>> table = pmle.anova(pmle.fit(model, plants, reml="loc"))
    >>> table["term"], round(table["statistic"][0], 4), round(table["denominator_df"][0], 4)
    (['soil'], 12.5, 2.0)
    """
    estimation = require_estimates(fit)
    if isinstance(name, Fit):
        raise ModelError("anova tests one fit's terms. For two, use pmle.lr_test(smaller, larger).")
    known = estimation.model.designs
    designs = list(known.values()) if name is None else [find_design(known, name)]
    designs = [one for one in designs if one.smooths or any(term.variables for term in one.terms)]
    if not designs:
        raise ModelError(
            f"anova tests the terms of a formula, and {name or fit.model.name} has none. For any "
            "other hypothesis, use pmle.wald_test."
        )
    with pmle_settings():
        covariance = chosen_covariance(estimation, robust, cluster)
    tests = {
        f"{design.name}.{term}" if designs[1:] else term: test
        for design in designs
        for term, test in (
            *(_term_tests(estimation, design, covariance) if design.labels else ()),
            *((one.label, _smooth_test(estimation, one.latent)) for one in design.smooths),
        )
    }
    notes = list(covariance.notes)
    if lost := [term for term, test in tests.items() if math.isnan(test.statistic)]:
        notes.append(f"There is no test of {listing(lost)}: see the fit's findings.")
    if any(design.dependencies for design in designs):
        notes.append("As columns are aliased, a term has only the df that it adds to the others.")
    return Anova(tests, f"Type II Wald tests{covariance.phrase}", tuple(notes))


def _term_tests(
    estimation: Estimation, design: Design, covariance: Covariance
) -> Iterator[tuple[str, WaldTest]]:
    """Each term's test, which depends neither on the terms' order nor on the factors' baselines.

    It is of the part of the term's coefficients that is uncorrelated with those of the terms which
    contain it. Columns count as aliased as if it and those came last, so a term keeps only the
    degrees of freedom that it adds to the others.
    """
    layout, scalars = estimation.layout, estimation.layout.blocks[design.coef].scalars
    fitted = np.c_[estimation.values[scalars], estimation.curvature_spread[scalars]]
    unknown = np.flatnonzero((layout.free | layout.aliased)[scalars]).tolist()

    def columns(terms: Sequence[Term]) -> list[int]:
        return [k for term in terms for k in unknown if term.span.start <= k < term.span.stop]

    straight_parts = {label for smooth in design.smooths for label in smooth.straight}
    # A smooth is centred, so one by a factor does not contain that factor.
    terms = [t for t in design.terms if t.variables and not straight_parts & set(t.labels())]
    for term in terms:
        own = columns([term])
        above = columns([t for t in terms if set(term.variables) < set(t.variables)])
        order = [*sorted(set(unknown) - {*own, *above}), *own, *above]
        moved, held = _with_aliasing_in(order, design, fitted)
        own, above = ([k for k in some if k not in held] for some in (own, above))
        values, root, slopes = moved[:, 0], moved[:, 1:], np.zeros((len(own), len(above)))
        if own and above and not np.isnan(root[own + above]).any():
            of_own, of_above = covariance.root(root[own]), covariance.root(root[above])
            errors = np.linalg.norm(of_above, axis=1)
            slopes = np.linalg.lstsq(of_above.T / errors, of_own.T)[0].T / errors
        adjusted = values[own] - slopes @ values[above], root[own] - slopes @ root[above]
        yield term.label, _joint_test(estimation, *adjusted, covariance)


def _with_aliasing_in(
    order: Sequence[int], design: Design, coef: np.ndarray
) -> tuple[np.ndarray, list[int]]:
    """Equivalent coefficients (on axis 0), and those held at 0, had the columns this order."""
    if not design.dependencies:
        return coef, []
    found = reordered(design.null_space[: len(coef)], order)
    # A sparse product keeps a coefficient that has no error from spoiling unrelated ones.
    moves = scipy.sparse.csr_array(np.transpose(list(found.values())))
    return coef - moves @ coef[list(found)], list(found)


def _smooth_test(estimation: Estimation, name: str) -> WaldTest:
    """The test that a smooth is 0 everywhere, after Wood (2013).

    It takes the directions in which the fitted values vary most, as many as the smooth has degrees
    of freedom. The penalty holds the others near 0, where they would only dilute the test.
    """
    smooth, is_f = smoothness(estimation)[name], bool(estimation.integrated.any())
    if np.isnan(smooth.root).any() or not (smooth.information @ smooth.root).any():
        return WaldTest(math.nan, 0, math.nan if is_f else math.inf, math.nan, _is_f=is_f)
    sizes, axes = np.linalg.eigh(smooth.information)
    to_fitted = (axes * np.sqrt(sizes.clip(0))).T
    axes, errors, directions = np.linalg.svd(to_fitted @ smooth.root, full_matrices=False)
    rank = min(max(smooth.reference_df, 1.0), float(np.sum(errors > _RANK_TOLERANCE * errors[0])))
    shares = np.minimum(rank - np.arange(count := math.ceil(rank)), 1.0)
    chi_squared = float(shares @ ((to_fitted @ smooth.values @ axes)[:count] / errors[:count]) ** 2)
    df = estimation.joint_df(directions[:count])
    p_value = float(joint_p_value(chi_squared, rank, df))
    return WaldTest(chi_squared / rank if is_f else chi_squared, rank, df, p_value, _is_f=is_f)


def _joint_test(
    estimation: Estimation, differences: np.ndarray, root: np.ndarray, covariance: Covariance
) -> WaldTest:
    """The test that some differences are all 0, given their root from the curvature."""
    is_f = bool(estimation.integrated.any())
    if np.isnan(root).any() or not root.any():
        count = len(root) if root.any() else 0
        return WaldTest(math.nan, count, math.nan if is_f else math.inf, math.nan, _is_f=is_f)
    errors = np.linalg.norm(root, axis=1)
    scale = np.where(errors > 0, errors, 1.0)
    axes, sizes, directions = np.linalg.svd(root / scale[:, None], full_matrices=False)
    rank = int(np.count_nonzero(sizes > _RANK_TOLERANCE * sizes[0]))
    scaled, axes, directions = differences / scale, axes[:, :rank], directions[:rank]
    if np.abs(scaled - axes @ (scaled @ axes)).max() > _CONSISTENT * (1 + np.abs(scaled).max()):
        raise ModelError(
            "no parameters can meet this null: some of its entries are fixed, or follow from the "
            "others. Test only entries that can vary apart."
        )
    whitened = scaled @ axes / sizes[:rank]
    if covariance.factor is not None:
        axes, sizes, _ = np.linalg.svd(covariance.root(directions), full_matrices=False)
        if np.count_nonzero(sizes > (covariance.least or _CONSISTENT)) < rank:
            raise DataError(
                f"the sandwich cannot test {rank} values at once: it has too few independent "
                "units or clusters, or a coefficient rests on only one of them"
            )
        whitened = whitened @ axes / sizes
    chi_squared = float(whitened @ whitened)
    principal = np.linalg.svd(root @ directions.T, full_matrices=False).Vh @ directions
    df = estimation.joint_df(principal[:, : estimation.curvature_spread.shape[1]])
    p_value = float(joint_p_value(chi_squared, rank, df))
    return WaldTest(chi_squared / rank if is_f else chi_squared, rank, df, p_value, _is_f=is_f)
