"""What a fit says of each smooth: its curve's coefficients, and its degrees of freedom."""

from typing import NamedTuple

import numpy as np

from pmle.fitting.effects import table
from pmle.fitting.estimates import Estimates
from pmle.fitting.estimation import Estimation


class Smoothness(NamedTuple):
    """One smooth. Its entries are its straight part if that is free, and then its curve's.

    Let F be the matrix that takes the unpenalised estimates to the penalised ones. The curves' part
    of it is the identity less their covariance, if each is in units of its sd.
    """

    values: np.ndarray
    root: np.ndarray
    """The entries' rows of the spread, given the smooth's sd."""
    information: np.ndarray
    """The part of their precision that comes from the rows."""
    curved: float
    """The trace of F over the curve's entries."""
    edf: float
    """Its trace over all the entries."""
    reference_df: float
    """The trace of 2F - F², which a test takes."""


def smoothness(estimation: Estimation) -> dict[str, Smoothness]:
    """Each smooth, by the name of its latent. It is empty if the fit failed."""
    conditional, layout, found = estimation.computed.conditional, estimation.layout, {}
    if conditional is None or conditional.curves is None:
        return {}
    spread = estimation.curvature_spread.copy()
    spread[layout.in_curve] = estimation.curves_root
    pairs = zip(estimation.model.smooths, conditional.curves.information, strict=True)
    for smooth, information in pairs:
        scalars, curve = estimation.model.scalars_of(smooth), layout.blocks[smooth.latent].scalars
        curved = max(smooth.width - np.sum(spread[curve] ** 2), 0.0)
        found[smooth.latent] = Smoothness(
            estimation.values[scalars],
            spread[scalars],
            information,
            curved,
            curved + len(scalars) - smooth.width,
            len(scalars) - np.sum((spread[curve] @ estimation.curves_root.T) ** 2),
        )
    return found


def curve_table(estimation: Estimation, name: str) -> Estimates:
    """The coefficients of a smooth's curve, with their errors."""
    (smooth,) = (one for one in estimation.model.smooths if one.latent == name)
    blocks, own = estimation.layout.blocks, smoothness(estimation)[name]
    sd, curve = estimation.values[blocks[smooth.parameter].scalars], slice(-smooth.width, None)
    values, root = sd * own.values[curve], sd * own.root[curve]
    title, notes = f"Coefficients of the curve of {name}", ["Its sd is taken as known."]
    return table(blocks[name], values, np.linalg.norm(root, axis=1), [root], title, notes)
