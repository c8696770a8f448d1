"""Where climbs begin: a first point that is finite, and others that draw on the data."""

from collections.abc import Iterator

import numpy as np

from pmle.dist import Distribution
from pmle.errors import ModelError
from pmle.fitting.objective import Objective
from pmle.params.layout import Layout
from pmle.params.transforms import link

_TRIES = 400
_SAMPLE = 2000
_WIDEST = 50


def samples(objective: Objective) -> list[np.ndarray]:
    """The same few rows of each numeric column that the model reads, with NaN for gaps."""
    found = []
    for column in objective.bound.columns():
        if not (column.text or column.sparse) and column.values.size:
            values = np.atleast_1d(column.values)
            count = len(values)
            rows = np.random.default_rng(0).choice(count, min(count, _SAMPLE), replace=False)
            # A long row is a sequence of like values; a short one has a variable a place.
            own = values[rows].reshape(len(rows), -1).astype(float)
            own = own.T if own.shape[1] <= _WIDEST else own.reshape(1, -1)[:, :_SAMPLE]
            found += [x for x in np.where(np.isfinite(own), own, np.nan) if not np.isnan(x).all()]
    return found


class Guesser:
    """Makes up parameter values on the scales of the data."""

    def __init__(self, objective: Objective, rng: np.random.Generator) -> None:
        self.objective, self.layout, self.rng = objective, objective.layout, rng
        self.samples = samples(objective)

    def guess(self, z: np.ndarray, share: float) -> np.ndarray:
        """z, with about this share of the declarations drawn afresh."""
        rng, z = self.rng, z.copy()
        for block, transform, span in self.layout.parts():
            count = span.stop - span.start
            if not count or rng.random() > share:
                continue
            fresh = np.where(transform.curved, z[span], 0.0) + rng.standard_normal(
                count
            ) * rng.choice([0.1, 1.0, 3.0])
            values = self._values(count) if self.samples and rng.random() < 0.75 else None
            if values is not None and block.declaration.kind in (
                "interval",
                "ordered",
                "covariance",
            ):
                owners = transform.owners
                if block.declaration.kind == "ordered":
                    spread = np.log(np.ptp(values) / count + 1e-300)
                    drawn = np.where(transform.curved, spread, values.min())
                elif block.declaration.kind == "covariance":
                    drawn = np.where(
                        transform.low[owners] == 0, np.log(np.abs(values) + 1e-300), 0.0
                    )
                else:
                    drawn = link(values, transform.low[owners], transform.high[owners])
                fresh = np.where(
                    np.isfinite(drawn) & (np.abs(drawn) < np.where(transform.curved, 200, np.inf)),
                    drawn,
                    fresh,
                )
            elif rng.random() < 0.3:
                fresh = np.where(transform.curved, 5 * fresh, fresh * 10.0 ** rng.integers(-8, 8))
            z[span] = fresh
        return z

    def _values(self, count: int) -> np.ndarray:
        rng = self.rng
        x = self.samples[rng.integers(len(self.samples))]
        x = x[~np.isnan(x)]
        spread = x.std() or np.abs(x).max() or 1.0
        size = spread * np.exp(rng.standard_normal(count))
        options = [
            rng.choice(x, count),
            size,
            size,
            1 / size,
            x.min() - size,
            x.max() + size,
            x.min() * rng.random(count),
        ]
        return options[rng.choice(len(options), p=[0.35, 0.15, 0.15, 0.05, 0.1, 0.1, 0.1])]

    def promising(self, z: np.ndarray, tries: int) -> np.ndarray:
        """A fresh guess, improved by redrawing a few declarations at a time."""
        best = self.guess(z, 1.0)
        lowest = self.objective.value(best)
        for _ in range(tries):
            trial = self.guess(best if lowest < np.inf else z, 0.4)
            if (level := self.objective.value(trial)) < lowest:
                best, lowest = trial, level
        return best


def usable(objective: Objective, z: np.ndarray) -> bool:
    """Whether the loss and its gradient are finite at z."""
    level, grad = objective.slope(z)
    return level < np.inf and bool(np.isfinite(grad).all())


def _at_prior_means(layout: Layout, z: np.ndarray) -> np.ndarray:
    """z, with each parameter that has a prior moved to that prior's mean."""
    z = z.copy()
    for block, transform, span in layout.parts():
        if isinstance(prior := block.declaration.prior, Distribution) and not prior._support_ndim:
            with np.errstate(all="ignore"):
                moved = transform.unconstrain(np.broadcast_to(prior.mean(), block.shape).ravel())
            z[span] = np.where(np.isfinite(moved), moved, z[span])
    return z


def finite_starts(
    objective: Objective, z: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Usable points, those near z first. When they run out, raises the reason."""
    guesser, layout = Guesser(objective, rng), objective.layout
    nearby = z + 0.01 * rng.standard_normal(len(z))
    tries = int(np.clip(2e8 // (objective.cells + len(z) + 1), 20, _TRIES))
    for trial in (nearby, _at_prior_means(layout, nearby)):
        if usable(objective, trial):
            yield trial
    for attempt in range(tries if len(z) else 0):
        trial = guesser.guess(z, 0.3 if attempt < tries / 4 else 0.8)
        if usable(objective, trial):
            yield trial
    objective.bound.explain(layout.tree(layout.values(nearby)))
    if not np.isfinite(objective.log_prior(nearby)):
        raise ModelError("the prior is not finite at any start tried: give an init where it is")
    broken = ~np.isfinite(objective.slope(nearby)[1])
    names = ", ".join(layout.names[i] for i in layout.owners[broken][:8])
    raise ModelError(
        f"the objective's derivatives{f' in {names}' if names else ''} are not finite at any start "
        "tried. The usual cause is a jnp.where whose unused branch is NaN or infinite, such as "
        "log(0): make that branch's input harmless first, or use pmle.dist."
    )
