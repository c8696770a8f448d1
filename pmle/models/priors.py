"""A model's priors as one function of its parameters."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pmle.dist import traits
from pmle.errors import ModelError
from pmle.models.tracing import checks, graph
from pmle.models.tracing.operators import careful_operators
from pmle.models.tracing.traced import Traced, trace
from pmle.numerics.arrays import Params
from pmle.params.layout import Layout, leaves
from pmle.params.modules import restored
from pmle.params.trees import map_named

LogPrior = Callable[[Params], ArrayLike]


def trace_prior(layout: Layout, joint: LogPrior | None) -> Traced | None:
    """The declared priors plus the model's own `log_prior`; None if it has neither."""
    if joint is None and all(block.declaration.prior is None for block in layout.blocks.values()):
        return None

    def log_prior(params: Params) -> Array:
        total = _declared(layout, params)
        if joint is None:
            return total
        with careful_operators():
            if (terms := joint(restored(params))) is None:
                raise ModelError("log_prior returned None: it must return a log-density")
        return total + jnp.sum(terms)

    with checks.tracing("log_prior"):
        return trace(log_prior, layout.tree(np.zeros(layout.count)))


def parameters_of(prior: Traced | None, layout: Layout) -> graph.Tags:
    """The names of the parameters that a traced prior depends on."""
    if prior is None:
        return graph.NOTHING
    names = jax.tree.leaves(map_named(lambda name, _: name, layout.declarations))
    tags = prior.tags([frozenset({name}) for name in names])
    return graph.propagate(prior.structure.jaxpr, tags)[0]


def _declared(layout: Layout, params: Params) -> Array:
    """The sum of the declared priors. A fixed entry's own prior is left out."""
    total = jnp.zeros(())
    for name, value in leaves(params).items():
        block = layout.blocks[name]
        prior, free = block.declaration.prior, layout.free[block.scalars].reshape(block.shape)
        if prior is None or not free.any():
            continue
        try:
            terms = traits.log_prob(prior, value)
        except (TypeError, ValueError) as error:
            raise ModelError(
                f"the prior of {name} does not suit its shape {block.shape}: {error}"
            ) from error
        if terms.shape != block.shape[: terms.ndim]:
            raise ModelError(f"the prior of {name} has shape {terms.shape}, not {block.shape}")
        counted = free.reshape((*terms.shape, -1)).any(axis=-1)
        total += (terms if counted.all() else jnp.where(counted, terms, 0.0)).sum()
    return total
