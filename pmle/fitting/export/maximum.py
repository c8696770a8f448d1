"""`pmle.maximize`: a fit that is a pure JAX function of its data."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.data.stand_in import is_traced
from pmle.errors import ModelError, suggestion
from pmle.fitting.evaluate.losses import ModelLoss, Summands
from pmle.fitting.export.climb import End, climb, follow
from pmle.fitting.export.hosted import maximum_on_host
from pmle.fitting.export.turns import in_turns
from pmle.fitting.record import Fit, estimation_of
from pmle.fitting.search.first_point import Init, first_points
from pmle.models.model import Model, definition_of
from pmle.models.problem import Part
from pmle.models.program import Graphs, Program
from pmle.models.traced_data import bind_traced
from pmle.numerics.arrays import Params
from pmle.numerics.compiling import guarded
from pmle.numerics.settings import pmle_settings, require_x64
from pmle.optimize.driver import step_limits
from pmle.params.layout import Layout, given_leaves
from pmle.params.modules import restored

_TURN_CELLS, _MOST_AT_ONCE = 2**12, 64
"""Under `vmap`, a CPU climbs on about this many numbers at once, and in at most this many cases."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Maximum:
    """The result of `maximize`. It is a pytree, so `jit` and `vmap` can return it."""

    _params: Params
    log_likelihood: Array
    regular: Array
    """Whether this is a regular maximum. If not, the rest only says where the climb ended."""

    @property
    def params(self) -> Params:
        """The estimates, nested and shaped like the declarations."""
        return restored(self._params)

    def __repr__(self) -> str:
        fields = (
            f"{name}={getattr(self, name)}" for name in ("params", "log_likelihood", "regular")
        )
        return f"Maximum({', '.join(fields)})"


def maximize(model: Model, arrays: object, *, init: Init = None) -> Maximum:
    """Climb to the nearest maximum, as a function that `jit`, `vmap` and `grad` can transform.

    It takes the Newton steps of `fit` from one start, and applies the same test for a regular
    maximum. Derivatives in the arrays come from the implicit function theorem, and are NaN where
    the result is not regular. It needs JAX's 64-bit mode.

    A model with smooths or sparse latents is fitted through a host callback, with no derivatives.

    Args:
        model: made by `log_joint`, `story`, `iid` or `regression`.
        arrays: a dict of complete columns, or one bare array. Any may be traced, apart from those
            that say which rows share a latent.
        init: start values, which may be traced, or a `Fit`. A fit of this same model also supplies
            its levels, knots and quadrature points, which traced data cannot.

    Returns:
        A pytree with `params`, `log_likelihood` and `regular`. Bad values raise nothing: `regular`
        is false for data that are NaN or impossible, as for any other failure.

    >>> import jax, numpy as np, pmle
    >>> model, counts = pmle.iid(pmle.dist.Poisson), np.array([[1, 2, 6], [0, 0, 0]])
    >>> with jax.enable_x64():
    ...     best = jax.vmap(lambda x: pmle.maximize(model, x))(counts)
    ...     print(best.params["rate"].round(6), best.regular)
    [3. 0.] [ True False]
    """
    require_x64("maximize")
    fitted = estimation_of(init).model if isinstance(init, Fit) else None
    with pmle_settings():
        problem = bind_traced(definition_of(model), arrays, fitted)
        if (modes := problem.program.modes()).order < 2:
            raise ModelError(
                f"maximize needs second derivatives, which JAX cannot take of {modes.obstacle}. "
                "Use a jax.custom_jvp, or diffrax with adjoint=diffrax.ForwardMode()."
            )
        layout, valid = problem.program.layout, jnp.array(problem.checks).all()
        start = jnp.where(valid, _start(layout, init), jnp.nan)
        if problem.is_traceable:
            limits = step_limits(layout.is_log_scale, np.eye(layout.size))
            maximum = problem.program.traced_once(_maximum)
            z, log_likelihood, regular = maximum(problem.part, start, limits)
        else:
            z, log_likelihood, regular = maximum_on_host(problem.model, arrays, start)
        log_likelihood = jnp.where(valid, log_likelihood, jnp.nan)
        return Maximum(layout.shown(layout.values(z)), log_likelihood, regular & valid)


def _start(layout: Layout, init: Init) -> Array:
    """The first coordinates. Traced values cannot be checked, and give NaN if they are invalid."""
    if not (isinstance(init, Mapping) and is_traced(init)):
        return jnp.asarray(first_points(layout, init, {})[0][0])
    given = given_leaves(init)
    traced = {name: given.pop(name) for name in list(given) if is_traced(given[name])}
    for name in traced.keys() - layout.blocks.keys():
        raise ModelError(
            f"init names {name!r}, which is not a whole parameter. "
            + suggestion(name, layout.blocks)
        )
    z = _start(layout, given)
    for block, transform, span in layout.parts():
        if block.name in traced:
            if np.shape(traced[block.name]) not in ((), block.shape):
                raise ModelError(f"init for {block.name} must be numbers of shape {block.shape}")
            values = jnp.broadcast_to(traced[block.name], block.shape).ravel().astype(float)
            values = jnp.where(np.isnan(transform.fixed), values, transform.fixed)
            z = z.at[span].set(transform.unconstrain(values))
    return z


def _maximum(
    program: Program, part: Part, start: Array, limits: np.ndarray
) -> tuple[Array, Array, Array]:
    """The coordinates and the log-likelihood at the end of a climb, and whether it is regular."""

    def loss_of(graphs: Graphs, part: Part) -> ModelLoss:
        return ModelLoss(program.using(graphs), Summands((part,)))

    def search(graphs: Graphs, part: Part, start: Array, limits: np.ndarray) -> End:
        return climb(loss_of(graphs, part), start, limits)

    loss = loss_of(program.graphs, part)
    if not len(start):
        return start, _log_likelihood(loss, start), jnp.isfinite(loss.value(start))
    cells = max(map(np.size, jax.tree.leaves(part)), default=1) * program.effort * len(start)
    at_once = int(np.clip(_TURN_CELLS // cells, 1, _MOST_AT_ONCE))
    end = in_turns(search, at_once)(*jax.lax.stop_gradient((program.graphs, part, start, limits)))
    # Second derivatives of the maximum need third derivatives of the loss.
    gradient = jax.grad(ModelLoss(program.to_order(3), loss.summands).value)
    z = follow(guarded(gradient), end)
    return z, _log_likelihood(loss, z), end.regular


def _log_likelihood(loss: ModelLoss, z: Array) -> Array:
    return -guarded(loss.value)(z) - loss.program.log_prior(loss.program.constrain(z))
