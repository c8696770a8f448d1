"""Minimise a function with kinks by BFGS, and test for stationarity by gradient sampling.

The code is plain NumPy, and it expects the coordinates to be scaled to a size of about 1.
"""

from collections.abc import Callable

import numpy as np
from scipy.optimize import nnls

ValueAndGrad = Callable[[np.ndarray], tuple[float, np.ndarray]]
"""A function that returns the value and the gradient at a point."""

# The Wolfe constants, as fractions of the initial slope. A step must achieve the first on average
# (Armijo's condition), and end on a slope that is no steeper than the second.
_SUFFICIENT_DECREASE = 1e-4
_CURVATURE = 0.5

# This many halvings take a step of length 1 below float64's rounding error.
_MAX_LINE_SEARCH_STEPS = 60
# A combination of gradients shorter than this, in the scaled coordinates, counts as zero.
_STATIONARY_NORM = 1e-6
# Both methods converge only linearly at a kink, so their budgets grow with the dimension.
_BFGS_STEPS, _BFGS_STEPS_PER_COORDINATE = 200, 100
_SAMPLES, _SAMPLES_PER_COORDINATE = 30, 20
# SciPy's `nnls` raises if it runs out of iterations, so it gets far more than its default.
_NNLS_STEPS_PER_GRADIENT = 50


def bfgs(function: ValueAndGrad, size: int) -> np.ndarray:
    """Run BFGS from the origin with a weak Wolfe line search, and return the last point.

    Library versions use the strong Wolfe condition, which no step across a kink can meet.
    """
    x, inverse = np.zeros(size), np.eye(size)
    value, grad = function(x)
    for _ in range(_BFGS_STEPS + _BFGS_STEPS_PER_COORDINATE * size):
        direction = -inverse @ grad
        slope = grad @ direction
        short, long, length, found = 0.0, np.inf, 1.0, None
        for _ in range(_MAX_LINE_SEARCH_STEPS if slope < 0 else 0):
            new_value, new_grad = function(x + length * direction)
            decreases = new_value < value + _SUFFICIENT_DECREASE * length * slope
            if not (decreases and np.isfinite(new_grad).all()):
                long = length
            else:
                short, found = length, (new_value, new_grad)
                if new_grad @ direction >= _CURVATURE * slope:
                    break
            length = 2 * short if np.isinf(long) else (short + long) / 2
        if found is None:
            break
        step, change = short * direction, found[1] - grad
        x, (value, grad) = x + step, found
        if (curvature := step @ change) > 0:
            implied_step = inverse @ change / curvature
            inverse += (1 / curvature + change @ implied_step / curvature) * np.outer(step, step)
            inverse -= np.outer(step, implied_step) + np.outer(implied_step, step)
    return x


def sample_gradients(function: ValueAndGrad, size: int, radius: float) -> tuple[np.ndarray, float]:
    """Sample gradients near the origin, and measure the shortest vector in their convex hull.

    Returns the gradients and that vector's length, which is 0 at a stationary point. Each new
    gradient is taken at distance `radius` along the descent direction that the earlier ones give.
    """
    noise = np.random.default_rng(0).standard_normal((size + 1, size))
    grads = [function(sign * radius * row)[1] for row in noise for sign in (1, -1)]
    # Non-negative least squares seeks weights that cancel the gradients and add up to 1.
    target, length = np.append(np.zeros(size), 1.0), np.inf
    for _ in range(_SAMPLES + _SAMPLES_PER_COORDINATE * size):
        if not np.isfinite(grads).all():
            break
        matrix = np.vstack([np.transpose(grads), np.ones(len(grads))])
        weights, _ = nnls(matrix, target, maxiter=_NNLS_STEPS_PER_GRADIENT * len(grads))
        shortest = weights @ grads / weights.sum()
        length = float(np.linalg.norm(shortest))
        if length < _STATIONARY_NORM:
            break
        grads.append(function(-radius * shortest / length)[1])
    return np.array(grads), length
