"""Where climbs begin: a first point that is finite, and others that draw on the data."""

from collections.abc import Iterator

import numpy as np

from pmle.dist import Distribution
from pmle.errors import ModelError
from pmle.fitting.driver import Driver, Point
from pmle.fitting.objective import Objective
from pmle.params.layout import Layout
from pmle.params.transforms import link

_TRIES = 400
_SAMPLE = 2000


class Guesser:
    """Makes up parameter values on the scales of the data."""

    def __init__(self, objective: Objective, rng: np.random.Generator) -> None:
        self.objective, self.layout, self.rng = objective, objective.layout, rng
        self.samples: list[np.ndarray] = []
        for column in objective.bound.columns():
            if not (column.text or column.sparse) and column.values.size:
                values = np.atleast_1d(column.values)
                values = values.reshape(len(values), -1)
                rows = np.random.default_rng(len(values)).choice(
                    len(values), min(len(values), _SAMPLE), replace=False
                )
                sample = values[rows, :200].astype(float).T
                self.samples += [
                    x
                    for x in np.where(np.isfinite(sample), sample, np.nan)
                    if not np.isnan(x).all()
                ]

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


def twins(point: Point) -> list[np.ndarray]:
    """Groups of coordinates that the objective treats alike here, as a mixture's components are."""
    keys = np.stack([point.z, point.grad, np.diagonal(point.hessian)], axis=1)
    slack = 1e-9 * np.abs(keys) + 1e-12 * np.abs(keys[:, 2:])
    firsts = (np.abs(keys[:, None] - keys) <= slack).all(axis=-1).argmax(axis=0)
    active = np.abs(keys[:, 1:]).max(axis=1) > 0
    groups = (np.flatnonzero(active & (firsts == first)) for first in np.unique(firsts))
    return [group for group in groups if len(group) > 1]


def components(driver: Driver, z: np.ndarray) -> list[np.ndarray]:
    """If the model is a mixture, the coordinates that are interchangeable at the default start."""
    program = driver.objective.program
    if driver.size < 2 or not (program.mixes or program.may_mix):
        return []
    point = driver.look(np.zeros_like(z))
    if point.value == np.inf:
        point = driver.look(z)
    curvatures = np.linalg.eigvalsh(point.hessian)
    # Twins can be a coincidence of the data. Components that coincide are never a clear peak.
    concave = curvatures[0] > 1e-12 * curvatures[-1]
    return twins(point) if program.mixes or not concave else []


def is_mixture(driver: Driver, z: np.ndarray) -> bool:
    """Whether the model has latents or interchangeable components."""
    return driver.objective.program.mixes or bool(components(driver, z))


class Scatter:
    """Starts for a mixture: fit it with its components tied, then draw them apart.

    The tied fit puts every parameter on the data's scale, whatever the units. A coordinate that
    ends at a column's mean is a location, and takes values from that column's rows. The others
    move by about the error that a single observation would leave.
    """

    def __init__(
        self, driver: Driver, z: np.ndarray, groups: list[np.ndarray], guesser: Guesser
    ) -> None:
        self.layout, self.rng, self.groups, self.guesser = (
            driver.layout,
            guesser.rng,
            groups,
            guesser,
        )
        layout, size = driver.layout, driver.size
        tied = np.eye(size)
        for group in groups:
            tied[:, group[0]] = tied[:, group].sum(axis=1)
            tied[:, group[1:]] = 0.0
        first = driver.look(z)
        idle = layout.curved & (np.abs(first.grad) < 1e-9 * (1 + abs(first.value)) * 1e-3)
        pooled = driver.climb(z, 300, tied[:, tied.any(axis=0) & ~idle])
        self.centre = np.where(layout.curved & idle, z, pooled.z)
        rows = max(
            [
                len(np.atleast_1d(c.values)) if not c.sparse else c.values.shape[0]
                for c in driver.objective.bound.columns()
            ],
            default=1,
        )
        rows = max(rows, np.nan_to_num(driver.objective.bound.n_obs))
        bends = np.abs((tied.T @ driver.look(pooled.z).hessian @ tied).diagonal()) @ tied.T
        spread = np.sqrt(rows / np.where(bends > 1e-300, bends, rows))
        self.spread = np.where(layout.curved, np.minimum(spread, 1.0), spread)
        values = layout.values(self.centre)[layout.owners]
        self.sources = [self._source(values[group[0]], group[0]) for group in groups]

    def _source(self, value: float, i: int) -> np.ndarray | None:
        """The column whose mean this coordinate has found, if it has no upper bound."""
        block = next(b for b, _, span in self.layout.parts() if span.start <= i < span.stop)
        if block.declaration.kind != "interval" or np.isfinite(block.declaration.high):
            return None
        gaps = [abs(value - np.nanmean(x)) / (np.nanstd(x) + 1e-300) for x in self.guesser.samples]
        return self.guesser.samples[int(np.argmin(gaps))] if min(gaps, default=1) < 0.1 else None

    def _rows(self, columns: list[np.ndarray], count: int) -> np.ndarray:
        """Rows that lie far apart, as k-means++ picks them."""
        points = np.nan_to_num([(x - np.nanmean(x)) / np.nanstd(x) for x in columns]).T
        rows: list[int] = []
        distances = np.full(len(points), 1e6)
        for _ in range(count):
            chances = (distances + 1e-12) / (distances + 1e-12).sum()
            options = self.rng.choice(len(points), 3, p=chances)
            after = np.minimum(distances, ((points - points[options, None]) ** 2).sum(axis=-1))
            best = after.sum(axis=1).argmin() if rows else 0
            rows.append(options[best])
            distances = after[best]
        return np.array(rows)

    def draw(self, attempt: int) -> np.ndarray:
        """A start. Even attempts place the locations on rows of the data; odd ones are blind."""
        layout, rng = self.layout, self.rng
        noise = self.spread * rng.standard_normal(len(self.centre))
        found = [(g, x) for g, x in zip(self.groups, self.sources, strict=True) if x is not None]
        found = [(g, x) for g, x in found if len(x) == len(found[0][1])]
        if not found or attempt % 3 == 2:
            return self.centre + noise * rng.choice([0.5, 1.0])
        z = self.centre + 0.3 * noise
        rows = self._rows([x for _, x in found], max(len(group) for group, _ in found))
        for group, x in found:
            owners = layout.owners[group]
            values = 0.9 * x[rows[: len(group)]] + 0.1 * np.nanmean(x)
            drawn = link(values, layout.low[owners], layout.high[owners])
            z[group] = np.where(np.isfinite(drawn), drawn + 0.03 * noise[group], z[group])
        return z
