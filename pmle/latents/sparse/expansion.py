"""How far Laplace's approximation is from the integral, by the next term of its series.

With Z = inverse(H), and T and F the third and fourth derivatives of -f at the mode, that term is

    -F[Z, Z] / 8  +  T[Z]' Z T[Z] / 8  +  T[Z, Z, Z]T / 12

(Shun and McCullagh, 1995). The first and last sums are means over random vectors of covariance Z.
Unlike the weights of importance sampling, these get more exact as the latents get more numerous.
"""

import numpy as np

from pmle.latents.sparse.laplace import Laplace, Local, Peak

_STEP = 0.01
"""In conditional standard deviations. T and F are differences of H over this."""
_LATENTS_IN_ALL, _DRAW_RANGE = 20_000, (2, 48)
"""The random vectors hold about this many numbers, with their count kept within this range."""
_ROUNDING = 1e-11
"""If H changes by less than this share over a standard deviation, the density is normal."""


def _draws(peak: Peak, count: int) -> np.ndarray:
    """Vectors of covariance Z, as rows. They come from the same signs at every call."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(peak.u), count))
    return (peak.factor.correlate(signs) * peak.moving[:, None]).T


def is_normal(laplace: Laplace, peak: Peak) -> bool:
    """Whether the density is normal in the latents, so that the approximation is exact."""
    with np.errstate(all="ignore"):
        entries = laplace.density.local(peak.theta, peak.u + _draws(peak, 1)[0]).entries
        change = np.abs(entries - peak.local.entries)[peak.moving[laplace.pattern.rows]]
        sizes = np.abs(peak.local.entries)[peak.moving[laplace.pattern.rows]]
    return bool((change <= _ROUNDING * sizes).all())


def next_term(laplace: Laplace, peak: Peak, weights: np.ndarray) -> float:
    """About what the blocks' log-integrals lack, weighted and added up."""
    pattern, density, (theta, u, local, factor, moving, _) = laplace.pattern, laplace.density, peak
    inverse, of_latents = pattern.inverse(factor), weights[pattern.blocks] * moving

    def square(vector: np.ndarray) -> float:
        return (of_latents * vector) @ factor.solve(vector * moving)

    zeros = np.zeros(len(weights)), np.zeros(len(u))
    traces = density.pullback(theta, u, Local(*zeros, inverse))[1]
    draws = _draws(peak, int(np.clip(_LATENTS_IN_ALL // len(u), *_DRAW_RANGE)))
    weighted_inverse, samples = inverse * of_latents[pattern.rows], []
    for x, y in zip(draws, np.roll(draws, 1, axis=0), strict=True):
        ahead, behind = (density.local(theta, u + step * x).entries for step in (_STEP, -_STEP))
        fourth = weighted_inverse @ (ahead + behind - 2 * local.entries) / _STEP**2
        third = np.bincount(pattern.rows, (ahead - behind) * y[pattern.columns], len(u))
        samples.append(square(third / (2 * _STEP)) / 12 - fourth / 8)
    return float(square(traces) / 8 + np.mean(samples))
