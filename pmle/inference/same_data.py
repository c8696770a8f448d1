"""Check that fits share their data, without which their likelihoods cannot be compared."""

import itertools
import warnings
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from pmle.data import digest
from pmle.errors import DataError, FitWarning
from pmle.fitting.record import Fit, estimation_of
from pmle.numerics.settings import pmle_settings

_SAME_COUNT = 1e-9
"""The relative difference in the summed weights that counts as rounding error."""


class _Read(NamedTuple):
    """The data that a fit read. Columns of equal values have equal numbers here."""

    columns: dict[Hashable, list[int]]
    outcomes: list[int]
    """The columns that a story draws. A log_joint does not say which those are."""
    censoring: list[int]
    """The columns that say which of a story's outcomes are censored."""

    def everything(self) -> set[int]:
        return set().union(*self.columns.values())

    def matches(self, other: "_Read") -> bool:
        """Whether the two have the same outcomes, as far as those are known."""
        common = self.everything() & other.everything()
        if self.outcomes and other.outcomes:
            return self.outcomes == other.outcomes
        if self.outcomes or other.outcomes:
            return set(self.outcomes or other.outcomes) <= common
        shared = self.columns.keys() & other.columns.keys()
        pairs = [(self.columns[name], other.columns[name]) for name in shared]
        return bool(common) and all(a == b for a, b in pairs if len(a) == len(b) == 1)


def _digests(fit: Fit) -> dict[Hashable, list[float]]:
    """The fingerprints of each column that a fit read, over all its blocks and processes."""
    problem, local = estimation_of(fit).problem(), []
    for block in problem.blocks():
        weights = block.rows.row_weights() if problem.binding.weights is not None else None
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
    """Refuse fits that differ in their rows, outcomes or weights."""
    with pmle_settings():
        digests = {name: _digests(fit) for name, fit in fits.items()}
    every_column = [column for of_fit in digests.values() for column in of_fit.values()]
    numbers = digest.kinds(itertools.chain(*every_column))

    def read(name: str) -> _Read:
        columns = {column: [numbers[d] for d in found] for column, found in digests[name].items()}
        rows = estimation_of(fits[name]).joined().rows
        outcomes, censoring = (
            sorted(number for column in some for number in columns[column.name])
            for some in (rows.outcomes(), rows.censoring())
        )
        return _Read(columns, outcomes, censoring)

    (first, fit), *others = fits.items()
    for name, other in others:
        differ = abs(fit.n_obs - other.n_obs) > _SAME_COUNT * fit.n_obs
        one, another = read(first), read(name)
        if differ or not one.matches(another):
            counts = f" ({fit.n_obs:g} and {other.n_obs:g} observations)" if differ else ""
            raise DataError(
                f"{first} and {name} were fitted to different data{counts}, so their likelihoods "
                "cannot be compared. Fit both to the same rows, outcomes and weights."
            )
        if one.outcomes and another.outcomes and one.censoring != another.censoring:
            warnings.warn(
                f"{first} and {name} take their censoring from different columns. Their "
                "likelihoods can be compared only if the same rows are censored in both.",
                FitWarning,
                stacklevel=3,
            )
