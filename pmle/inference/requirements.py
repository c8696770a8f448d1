"""Refuse a fit or an option that a method cannot work with."""

import itertools

from pmle.errors import ModelError, listing
from pmle.fitting.estimation import Estimation
from pmle.fitting.record import Fit, estimation_of
from pmle.inference.quantity import Quantity


def require_estimates(fit: Fit) -> Estimation:
    """What lies behind a fit. Anything but a fit that has estimates is refused."""
    estimation = estimation_of(fit)
    if fit.status == "failed":
        raise ModelError(f"this fit failed: {fit.findings[0].message}")
    return estimation


def require_maximum(fit: Fit, what: str) -> None:
    """Refuse a fit that has no highest value to measure from, or too many parameters."""
    if require_estimates(fit).verdict.status in ("unfinished", "unbounded"):
        raise ModelError(f"{what} needs a maximum to start from, but the fit is {fit.status}")
    if estimation_of(fit).verdict.root is None:
        raise ModelError(f"{what} refits with the Hessian, which this large model does not form")


def require_likelihood(fit: Fit, what: str) -> None:
    """Refuse a fit whose objective is only a pseudo-likelihood."""
    if require_estimates(fit).binding.sampling:
        raise ModelError(
            f'{what} needs a true likelihood, and a fit with weighting="sampling" has none. Use '
            "pmle.wald, or pmle.bootstrap with resampling."
        )


def require_not_integrated(quantity: Quantity) -> None:
    """Refuse to profile what has been integrated out, which the likelihood does not depend on."""
    integrated, latent = quantity.estimation.integrated, quantity.layout.latent
    if latent.any() and (moved := quantity.depends_on(latent)).any():
        raise ModelError(
            f"{listing(itertools.compress(quantity.names, moved))} cannot be profiled, as it "
            "depends on a smooth, which is integrated out: use pmle.wald."
        )
    if integrated.any() and (moved := quantity.depends_on(integrated)).any():
        raise ModelError(
            f"{listing(itertools.compress(quantity.names, moved))} cannot be profiled, as reml "
            "integrated it out. Name another parameter, use pmle.wald, or fit without reml."
        )


def check_level(level: float) -> None:
    """Refuse a level that is not a probability."""
    if not 0 < level < 1:
        raise ModelError(f"level must lie between 0 and 1, such as 0.95, not {level!r}")
