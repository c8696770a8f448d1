"""Check that fits share their data, without which their likelihoods cannot be compared."""

import dataclasses
import itertools
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from pmle.data import digest
from pmle.errors import DataError, FitWarning, ModelError, listing
from pmle.fitting.estimation import Estimation
from pmle.fitting.record import Fit, estimation_of
from pmle.models.marginal import Marginal
from pmle.models.story.bound.sources import StoryRows
from pmle.models.story.definition import StoryDefinition
from pmle.numerics.settings import pmle_settings

_SAME_COUNT = 1e-9
"""The relative difference in the summed weights that counts as rounding error."""


class _Read(NamedTuple):
    """The data that a fit read. Columns of equal values have equal numbers here."""

    columns: dict[Hashable, list[int]]
    outcomes: list[int]
    """The columns that a story draws. A log_joint does not say which those are."""
    modelled: list[int]
    """The same columns without the rows that `condition_on` takes as given."""
    censoring: list[int]
    """The columns that say which of a story's outcomes are censored."""

    def everything(self) -> set[int]:
        return set().union(*self.columns.values())

    def matches(self, other: "_Read") -> bool:
        """Whether the two have the same outcomes, as far as those are known."""
        common = self.everything() & other.everything()
        if self.outcomes and other.outcomes:
            return self.modelled == other.modelled
        if self.outcomes or other.outcomes:
            return set(self.outcomes or other.outcomes) <= common
        shared = self.columns.keys() & other.columns.keys()
        pairs = [(self.columns[name], other.columns[name]) for name in shared]
        return bool(common) and all(a == b for a, b in pairs if len(a) == len(b) == 1)


def _conditions(fit: Fit) -> bool:
    """Whether a fit takes the first rows of its sequences as given."""
    model = estimation_of(fit).model
    return isinstance(model, StoryDefinition) and model.sequencing.condition_on > 0


def _digests(fit: Fit, *, with_given: bool = True) -> dict[Hashable, list[float]]:
    """The fingerprints of each column that a fit read, over all its blocks and processes."""
    problem, local = estimation_of(fit).problem(), []
    for block in problem.blocks():
        weights = block.rows.row_weights() if problem.binding.weights is not None else None
        if not with_given:
            assert isinstance(block.rows, StoryRows)
            weights = block.rows.row_weights() * ~block.rows.rows.inputs.given
        local.append(
            {column.name: digest.digests(column, weights) for column in block.rows.columns()}
        )
    blocks = list(itertools.chain(*problem.hosts.share(local)))
    return {
        name: list(
            map(sum, itertools.zip_longest(*(block[name] for block in blocks), fillvalue=0.0))
        )
        for name in blocks[0]
    }


def require_same_data(fits: Mapping[str, Fit]) -> None:
    """Refuse fits that differ in their rows, outcomes or weights, or in what has a flat prior."""
    with pmle_settings():
        digests = {name: _digests(fit) for name, fit in fits.items()}
        later = {name: _digests(f, with_given=False) for name, f in fits.items() if _conditions(f)}
    every_column = [
        one for of_fit in (*digests.values(), *later.values()) for one in of_fit.values()
    ]
    numbers = digest.kinds(itertools.chain(*every_column))

    def read(name: str) -> _Read:
        columns = {column: [numbers[d] for d in found] for column, found in digests[name].items()}
        rows = estimation_of(fits[name]).joined().rows
        outcomes = sorted(number for column in rows.outcomes() for number in columns[column.name])
        modelled, censoring = (
            sorted(numbers[d] for column in some for d in (digests | later)[name][column.name])
            for some in (rows.outcomes(), rows.censoring())
        )
        return _Read(columns, outcomes, modelled, censoring)

    (first, fit), *others = fits.items()
    for name, other in others:
        differ = abs(fit.n_obs - other.n_obs) > _SAME_COUNT * fit.n_obs
        one, another = read(first), read(name)
        if differ or not one.matches(another):
            counts = f" ({fit.n_obs:g} and {other.n_obs:g} observations)" if differ else ""
            hint = " Rows that condition_on takes as given do not count." * bool(later)
            raise DataError(
                f"{first} and {name} were fitted to different data{counts}, so their likelihoods "
                f"cannot be compared. Fit both to the same rows, outcomes and weights.{hint}"
            )
        if one.outcomes and another.outcomes and one.censoring != another.censoring:
            warnings.warn(
                f"{first} and {name} take their censoring from different columns. Their "
                "likelihoods can be compared only if the same rows are censored in both.",
                FitWarning,
                stacklevel=3,
            )
        _require_same_count({first: fit, name: other})
        _require_same_walks({first: fit, name: other})
        _require_same_restriction({first: fit, name: other}, [one, another])


def _require_same_count(pair: Mapping[str, Fit]) -> None:
    """Refuse two stories of which only one models the number of rows."""
    models = {name: estimation_of(fit).model for name, fit in pair.items()}
    extended = [name for name, model in models.items() if model.expected_rows is not None]
    # A log-joint may have such a term of its own.
    if len(extended) == 1 and all(isinstance(one, StoryDefinition) for one in models.values()):
        raise ModelError(
            f"only {extended[0]} has expected_rows, so only its likelihood includes the number of "
            "rows, and the two cannot be compared. Give it to both, or to neither."
        )


def _require_same_walks(pair: Mapping[str, Fit]) -> None:
    """Refuse two likelihoods whose random walks differ in what has a flat prior."""

    def walks(fit: Fit) -> str:
        integral = estimation_of(fit).joined().rows.integral
        found = integral.walks if isinstance(integral, Marginal) else []
        return " and ".join(f"order {order} in {count} series" for order, count in found) or "none"

    (first, second), (ours, theirs) = pair, map(walks, pair.values())
    if ours != theirs:
        raise ModelError(
            f"{first} and {second} differ in their random walks ({ours}, against {theirs}). A walk "
            "starts from a flat prior, so their likelihoods cannot be compared: the outcome's "
            "units would choose the winner. Compare their forecasts of rows that were held out."
        )


def _require_same_restriction(pair: Mapping[str, Fit], reads: Sequence[_Read]) -> None:
    """Refuse two likelihoods unless REML took the same parameters out of both, or none."""
    (first, second), estimations = pair, list(map(estimation_of, pair.values()))
    ours, theirs = map(_integrated, estimations)
    if bool(ours) != bool(theirs):
        raise ModelError(
            f"only {first if ours else second} was fitted with reml, and a restricted likelihood "
            "cannot be compared with a full one. Fit both in the same way."
        )
    if not ours:
        return
    (columns, is_sure), (others, also_sure) = map(_covariates, estimations, reads)
    only_ours, only_theirs = (
        [name for name, numbers in some.items() if numbers not in rest.values()]
        for some, rest in ((columns, others), (others, columns))
    )
    names = sorted((ours | theirs)[key] for key in ours.keys() ^ theirs.keys())
    differing = names or (is_sure and also_sure and only_ours + only_theirs)
    if differing:
        raise ModelError(
            f"{first} and {second} differ in what reml integrated out "
            f"({listing(dict.fromkeys(differing))}), so their likelihoods cannot be compared. Use "
            "pmle.anova or pmle.wald_test, or fit both without reml."
        )
    if only_ours and only_theirs:
        warnings.warn(
            f"{first} reads {listing(map(repr, only_ours))}, and {second} "
            f"{listing(map(repr, only_theirs))}. Their restricted likelihoods can be compared only "
            "if the integrated parameters act on the same covariates in both.",
            FitWarning,
            stacklevel=4,
        )


def _integrated(estimation: Estimation) -> dict[Hashable, str]:
    """The names of what REML integrated out, by keys that ignore the order in an interaction."""
    layout = estimation.layout
    keys: list[Hashable] = list(layout.names)
    for design in (design for design in estimation.model.designs.values() if design.labels):
        crossings = (names for term in design.terms for names in term.crossings())
        keys[layout.blocks[design.coef].scalars] = [(design.name, *sorted(x)) for x in crossings]
    return dict(itertools.compress(zip(keys, layout.names, strict=True), estimation.integrated))


def _covariates(estimation: Estimation, read: _Read) -> tuple[dict[str, list[int]], bool]:
    """The columns that REML's parameters may act on, and whether formulas say that they do."""
    blocks, integrated = estimation.layout.blocks, estimation.integrated
    designs = [
        design
        for design in estimation.model.designs.values()
        if design.labels and integrated[blocks[design.coef].scalars].any()
    ]
    if is_sure := not (integrated & ~estimation.coefficients).any():
        fixed = (
            dataclasses.replace(one.formula, offsets=(), random=(), smooths=()) for one in designs
        )
        names = {name for formula in fixed for name in formula.columns}
    else:
        names = set(map(str, read.columns)) - set(estimation.group_counts)
    return {name: read.columns[name] for name in sorted(names) if name in read.columns}, is_sure
