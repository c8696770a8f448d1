"""Laplace's approximation to the marginal likelihood."""

import math

import jax
import numpy as np

from pmle.dist import Distribution
from pmle.errors import ModelError, listing
from pmle.fitting.result import Fit
from pmle.inference.estimates import require_fit
from pmle.models import graph
from pmle.numerics.settings import pmle_settings
from pmle.params.declarations import map_named
from pmle.params.layout import Block


def log_evidence(fit: Fit) -> float:
    """log p(data), with the parameters integrated out by a normal approximation at the MAP.

    It needs a regular fit and a proper prior for every free parameter. A declared prior that
    reaches beyond its parameter's range is renormalised to that range; a `log_prior` must be
    normalised already. The error falls like 1 / n.
    """
    require_fit(fit)
    if fit.status != "regular":
        raise ModelError(
            f"Laplace's approximation needs a regular fit, but this one is {fit.status}"
        )
    layout = fit._layout
    with pmle_settings():
        covered = _covered(fit)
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
    _, log_volume = np.linalg.slogdet(fit._spread[layout.owners, : layout.size])
    return float(
        fit.log_likelihood
        + fit.log_prior
        - log_mass
        + log_volume
        + layout.size * math.log(2 * math.pi) / 2
    )


def _covered(fit: Fit) -> graph.Tags:
    """The parameters that the model's `log_prior` depends on."""
    if fit.model._log_prior is None:
        return graph.NOTHING
    names = jax.tree.leaves(map_named(lambda name, _: name, fit.params))
    jaxpr = jax.make_jaxpr(fit.model._log_prior)(fit.params)
    return graph.NOTHING.union(*graph.propagate(jaxpr, [frozenset({name}) for name in names]))


def _log_mass(block: Block, free: np.ndarray) -> float:
    """The log of the prior's mass within the parameter's range."""
    declaration = block.declaration
    prior, kind = declaration.prior, declaration.kind
    if prior is None:
        return 0.0
    scalar = isinstance(prior, Distribution) and not prior._support_ndim
    if kind == "interval" and scalar and np.isfinite([declaration.low, declaration.high]).any():
        mass = prior.log_prob_between(declaration.low, declaration.high)
        return float(np.broadcast_to(mass, block.shape).ravel()[free].sum())
    if kind == "ordered" and scalar and free.all() and prior.batch_shape[-1:] in ((), (1,)):
        return -math.lgamma(block.shape[-1] + 1) * math.prod(block.shape[:-1])
    if kind == "interval" or (
        kind != "ordered" and not scalar and (free.all() or kind == "correlation")
    ):
        return 0.0
    raise ModelError(
        f"the prior of {block.name} is not normalised over its range, so it gives no evidence"
    )
