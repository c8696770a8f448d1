"""Laplace's approximation to the marginal likelihood."""

import math

import jax
import numpy as np

from pmle.dist import Distribution, traits
from pmle.errors import ModelError, listing
from pmle.fitting.estimation import Estimation
from pmle.fitting.record import Fit, estimation_of
from pmle.inference.requirements import require_likelihood
from pmle.models.tracing import graph
from pmle.numerics.arrays import Params
from pmle.numerics.settings import pmle_settings
from pmle.params.layout import Block
from pmle.params.trees import map_named


def log_evidence(fit: Fit) -> float:
    """log p(data), with the parameters integrated out by a normal approximation at the MAP.

    It needs a regular fit and a proper prior for every free parameter. A declared prior that
    reaches beyond its parameter's range is renormalised to that range; a `log_prior` must be
    normalised already. The error falls like 1 / n.

    Args:
        fit: the result of `pmle.fit`.

    >>> import pmle
    >>> @pmle.story({"mean": pmle.real(prior=pmle.dist.Normal(0.0, 1.0))})
    ... def noisy(p, row):
    ...     row.draw("x", pmle.dist.Normal(p["mean"], 1.0))
    >>> round(pmle.log_evidence(pmle.fit(noisy, [0.0])), 4)  # the density of Normal(0, sqrt 2) at 0
    -1.2655
    """
    require_likelihood(fit, "log_evidence")
    if fit.status != "regular":
        raise ModelError(
            f"Laplace's approximation needs a regular fit, but this one is {fit.status}"
        )
    estimation = estimation_of(fit)
    if estimation.integrated.any():
        raise ModelError("the evidence needs proper priors, and reml's is flat: fit without reml")
    layout = estimation.layout
    with pmle_settings():
        covered = _covered(estimation, estimation.params)
        blocks = [block for block in layout.blocks.values() if layout.free[block.scalars].any()]
        if bare := [
            b.name for b in blocks if b.declaration.prior is None and b.name not in covered
        ]:
            raise ModelError(
                "the evidence needs a proper prior for every parameter, and "
                f"{listing(bare)} has none"
            )
        log_mass = sum(_log_mass(block, layout.free[block.scalars]) for block in blocks)
    # The priors are densities over the scalars that the coordinates own, so measure volume there.
    _, log_volume = np.linalg.slogdet(estimation.spread[layout.scalar_of, : layout.size])
    log_peak = fit.log_likelihood + fit.log_prior - log_mass
    return float(log_peak + log_volume + layout.size * math.log(2 * math.pi) / 2)


def _covered(estimation: Estimation, params: Params) -> graph.Tags:
    """The parameters that the model's `log_prior` depends on."""
    if estimation.model.log_prior is None:
        return graph.NOTHING
    names = jax.tree.leaves(map_named(lambda name, _: name, params))
    prior = estimation.model.prior()
    assert prior is not None
    tags = prior.tags([frozenset({name}) for name in names])
    return graph.NOTHING.union(*graph.propagate(prior.structure.jaxpr, tags))


def _log_mass(block: Block, free: np.ndarray) -> float:
    """The log of the prior's mass within the parameter's range."""
    declaration = block.declaration
    prior, kind = declaration.prior, declaration.kind
    if prior is None:
        return 0.0
    scalar = isinstance(prior, Distribution) and not traits.event_ndim(prior)
    if kind == "interval" and scalar and np.isfinite([declaration.low, declaration.high]).any():
        mass = prior.log_prob_between(declaration.low, declaration.high)
        return float(np.broadcast_to(mass, block.shape).ravel()[free].sum())
    if kind == "interval" and not isinstance(prior, Distribution):
        return _foreign_log_mass(block, free)
    if kind == "ordered" and scalar and free.all() and prior.batch_shape[-1:] in ((), (1,)):
        return -math.lgamma(block.shape[-1] + 1) * math.prod(block.shape[:-1])
    if kind == "interval" or (
        kind != "ordered" and not scalar and (free.all() or kind == "correlation")
    ):
        return 0.0
    raise ModelError(
        f"the prior of {block.name} is not normalised over its range, so it gives no evidence"
    )


def _foreign_log_mass(block: Block, free: np.ndarray) -> float:
    """The same for another library's prior, which needs a `cdf` if it reaches beyond the range."""
    declaration = block.declaration
    prior, (low, high) = declaration.prior, traits.bounds(declaration.prior)
    cut_low, cut_high = np.any(low < declaration.low), np.any(high > declaration.high)
    if not hasattr(prior, "support") or not (cut_low or cut_high):
        return 0.0
    try:
        above = prior.cdf(declaration.high) if cut_high else 1.0
        mass = np.log(above - (prior.cdf(declaration.low) if cut_low else 0.0))
    except (AttributeError, NotImplementedError):
        raise ModelError(
            f"the prior of {block.name} reaches beyond its range, and has no cdf by which to "
            "renormalise it: use a family of pmle.dist"
        ) from None
    return float(np.broadcast_to(mass, block.shape).ravel()[free].sum())
