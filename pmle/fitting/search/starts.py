"""The search for a start where the loss is finite."""

from collections.abc import Iterator

import numpy as np

from pmle.dist import Distribution, traits
from pmle.errors import ModelError, described
from pmle.fitting.evaluate.objective import ModelObjective
from pmle.fitting.search.scatter.draws import Draws
from pmle.numerics.graphs import callbacks
from pmle.params.layout import Layout

_TRIES_WORK, _FEWEST_TRIES, _MOST_TRIES = 2e8, 20, 400
"""The search for a finite start may read this many numbers in all, within this range of tries."""
_NUDGE = 0.01
"""The standard deviation in z of the first try, which steps off a singular point such as 0."""
_EARLY_SHARE, _LATE_SHARE = 0.3, 0.8
"""The share of declarations that are redrawn. The first quarter of the tries stays nearer to z."""
_MOST_NAMES = 8
"""The most parameters that an error message lists."""
_STEEP_SHARE = 0.3
"""Scales are far too small if the loss falls by this share of itself for each unit of their log."""


def _at_prior_means(layout: Layout, z: np.ndarray) -> np.ndarray:
    """A copy of z with each parameter that has a prior moved to that prior's mean."""
    z = z.copy()
    for block, transform, span in layout.parts():
        prior = block.declaration.prior
        if isinstance(prior, Distribution) and not traits.event_ndim(prior):
            with np.errstate(all="ignore"):
                moved = transform.unconstrain(np.broadcast_to(prior.mean(), block.shape).ravel())
            z[span] = np.where(np.isfinite(moved), moved, z[span])
    return z


def finite_starts(
    objective: ModelObjective, z: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Points where the loss and its gradient are finite, with those near z first.

    When the tries run out, it raises an error that says why the loss is not finite.
    """
    layout, problem = objective.layout, objective.problem
    nearby = z + _NUDGE * rng.standard_normal(len(z))
    yield from filter(objective.is_finite, (nearby, _at_prior_means(layout, nearby)))
    tries = int(np.clip(_TRIES_WORK // (objective.cost + len(z) + 1), _FEWEST_TRIES, _MOST_TRIES))
    for attempt, drawn in enumerate(Draws(problem, rng)(tries)[0] if len(z) else ()):
        share = _EARLY_SHARE if attempt < tries / 4 else _LATE_SHARE
        redrawn = [np.full(span.stop - span.start, rng.random() < share) for span in layout.spans]
        if objective.is_finite(trial := np.where(np.concatenate(redrawn), drawn, z)):
            yield trial
    if not problem.model.is_numeric:
        with callbacks.failures() as errors:
            objective.value(nearby)
        for error in errors[:1]:
            raise ModelError(
                f"{problem.model.name} is not finite at any start tried, and a callback in it "
                f"raised {described(error)}. Correct that, or give an init at which it runs."
            ) from error
    problem.rows.explain(problem.params(nearby))
    if not np.isfinite(objective.log_prior(nearby)):
        raise ModelError("the prior is not finite at any start tried: give an init where it is")
    broken = ~np.isfinite(objective.value_and_grad(nearby)[1])
    names = ", ".join(layout.names[i] for i in layout.scalar_of[broken][:_MOST_NAMES])
    raise ModelError(
        f"the objective's derivatives{f' in {names}' if names else ''} are not finite at any start "
        "tried. The usual cause is a jnp.where whose unused branch is NaN or infinite, such as "
        "log(0): make that branch's input harmless first, or use pmle.dist."
    )


def rescaled(objective: ModelObjective, z: np.ndarray, given: np.ndarray) -> np.ndarray:
    """The start with all its positive parameters times one factor, if that fits better.

    From scales that are far too small, Newton's method takes a step for each factor of 1.6, and one
    scale may grow to explain everything while the others vanish. That matters if steps are costly.
    """
    layout = objective.layout
    is_positive = ((layout.low == 0) & (layout.high == np.inf))[layout.scalar_of]
    direction = 1.0 * (is_positive & layout.is_log_scale & ~given)
    if not direction.any():
        return z
    value, grad = objective.value_and_grad(z)
    # Where scales are too small, the loss falls about as exp(-2 z) does. Elsewhere it falls slower.
    while value < np.inf and -grad @ direction > _STEEP_SHARE * abs(value):
        trial = objective.value_and_grad(z + direction)
        if not trial[0] < value:
            break
        z, (value, grad) = z + direction, trial
    return z
