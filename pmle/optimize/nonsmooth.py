"""Minimise a function with kinks, and certify the result. Plain NumPy, in units of about 1."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import nnls

Slope = Callable[[np.ndarray], tuple[float, np.ndarray]]


def descend(slope: Slope, size: int) -> np.ndarray:
    """BFGS from 0 with a weak Wolfe search, which converges onto kinks.

    Library versions use the strong Wolfe condition, which no step across a kink can meet.
    """
    x, inverse = np.zeros(size), np.eye(size)
    value, grad = slope(x)
    for _ in range(200 + 100 * size):
        direction = -inverse @ grad
        rate = grad @ direction
        short, long, length, found = 0.0, np.inf, 1.0, None
        for _ in range(60 if rate < 0 else 0):
            new_value, new_grad = slope(x + length * direction)
            if not (new_value < value + 1e-4 * length * rate and np.isfinite(new_grad).all()):
                long = length
            else:
                short, found = length, (new_value, new_grad)
                if new_grad @ direction >= 0.5 * rate:
                    break
            length = 2 * short if np.isinf(long) else (short + long) / 2
        if found is None:
            break
        step, change = short * direction, found[1] - grad
        x, (value, grad) = x + step, found
        if (bend := step @ change) > 0:
            pulled = inverse @ change / bend
            inverse += (1 / bend + change @ pulled / bend) * np.outer(step, step)
            inverse -= np.outer(step, pulled) + np.outer(pulled, step)
    return x


def nearby_gradients(slope: Slope, size: int, radius: float) -> tuple[np.ndarray, float]:
    """Gradients within `radius` of 0, and the length of the shortest vector in their hull.

    That length is 0 at a stationary point. Each new gradient is taken in the direction that the
    earlier ones still call downhill.
    """
    noise = np.random.default_rng(0).standard_normal((size + 1, size))
    grads = [slope(sign * radius * row)[1] for row in noise for sign in (1, -1)]
    length = np.inf
    for _ in range(30 + 20 * size):
        if not np.isfinite(grads).all():
            break
        matrix = np.vstack([np.transpose(grads), np.ones(len(grads))])
        weights, _ = nnls(matrix, np.append(np.zeros(size), 1.0), maxiter=50 * len(grads))
        shortest = weights @ grads / weights.sum()
        length = float(np.linalg.norm(shortest))
        if length < 1e-6:
            break
        grads.append(slope(-radius * shortest / length)[1])
    return np.array(grads), length
