"""The forward algorithm, which gives the log-likelihood of a hidden Markov chain.

Its arguments are the (K,) `initial` probabilities, a `transition` of shape (K, K) or (T - 1, K, K),
and log p(x[t] | state) as `evidence` of shape (K, T). It goes step by step in logs, except for the
long chains that `blocked_chains` can take.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import cond, scan, stop_gradient

from pmle.numerics import blocked_chains, recurrences
from pmle.numerics.blocked_chains import Chain
from pmle.numerics.logspace import log_sum_exp, safe_log

# The blocked algorithm does K times the work of the plain one in far fewer iterations. It is used
# for sequences of at least this many steps, with at most this many states.
LONG_STEPS = 4096
_BLOCKED_MAX_STATES = 6


def log_likelihood(initial: Array, transition: Array, evidence: Array) -> Array:
    """Return log p(sequence)."""
    states, length = evidence.shape
    if length < LONG_STEPS or states > _BLOCKED_MAX_STATES:
        return stepwise(initial, transition, evidence)
    # As in logs, an impossible transition has derivative 0.
    transition = jnp.where(transition == 0, 0.0, transition)
    return _of_long(blocked_chains.in_blocks(safe_log(initial), transition, evidence))


def stepwise(initial: Array, transition: Array, evidence: Array) -> Array:
    """Return log p(sequence), one step at a time."""
    return _in_logs(safe_log(initial) + evidence[:, 0], transition, evidence[:, 1:])


def filtered(moves: Array, restarts: Array, *, implicit: bool = False) -> tuple[Array, Array]:
    """Return log p(state | x up to t) and log p(x[t] | earlier x), for sequences end to end.

    `moves` has log p(state, x[t] | previous state), of shape (T, K, K). Where a sequence
    `restarts`, all the previous states must give the same. With `implicit`, a long chain of few
    states is one of `recurrences`.
    """
    fresh = jnp.where(jnp.arange(moves.shape[1]) == 0, 0.0, -jnp.inf)

    def advance(belief: Array, inputs: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        belief = jnp.where(inputs[1], fresh, belief)
        # The moves from a state that is ruled out need not be valid.
        belief, step = _advance(belief, jnp.where(belief[:, None] > -jnp.inf, inputs[0], 0.0), 0.0)
        return belief, (belief, step)

    if not implicit or len(moves) < LONG_STEPS or len(fresh) > recurrences.MOST_NUMBERS:
        return scan(advance, fresh, (moves, restarts))[1]

    def step(belief: Array, inputs: tuple[Array, Array]) -> Array:
        return advance(belief[:, 0], inputs)[0][:, None]

    before = recurrences.states(step, fresh[:, None], (moves, restarts))
    return jax.vmap(advance)(before[..., 0], (moves, restarts))[1]


def _normalised(joint: Array) -> tuple[Array, Array]:
    step = log_sum_exp(joint)
    return joint - jnp.where(jnp.isfinite(step), step, 0.0), step


def _advance(belief: Array, log_move: Array, log_emission: Array | float) -> tuple[Array, Array]:
    """The log-probabilities of the next state, and the log-likelihood of that step."""
    return _normalised(log_sum_exp(belief[:, None] + log_move, 0) + log_emission)


def _in_logs(first: Array, transition: Array, later: Array, *, lean: bool = False) -> Array:
    """The recursion in logs, where no state can underflow and so fail to recover.

    If `lean`, derivatives compute each step again, which keeps K numbers a step and not K^2.
    """

    def advance(belief: Array, inputs: tuple[Array, Array | None]) -> tuple[Array, Array]:
        log_emission, move = inputs
        return _advance(belief, log_transition if move is None else move, log_emission)

    log_transition = safe_log(transition)
    belief, start = _normalised(first)
    timed = log_transition if log_transition.ndim == 3 else None
    body = jax.checkpoint(advance, prevent_cse=False) if lean else advance
    return start + scan(body, belief, (later.T, timed))[1].sum()


def _blocks_in_logs(chain: Chain) -> Array:
    transition, evidence = blocked_chains.in_order(chain)
    return _in_logs(evidence[:, 0], transition, evidence[:, 1:], lean=True)


@jax.custom_jvp
def _of_long(chain: Chain) -> Array:
    safe = blocked_chains.is_accurate(chain)
    return cond(safe, blocked_chains.log_likelihood, _blocks_in_logs, chain)


@_of_long.defjvp
def _(primals: tuple[Chain], tangents: tuple[Chain]) -> tuple[Array, Array]:
    (chain,), (change,) = primals, tangents
    value, slopes = _value_and_grad(blocked_chains.is_accurate(stop_gradient(chain)), chain)
    moved = slopes.transition * change.transition, slopes.evidence * change.evidence
    return value, moved[0].sum() + moved[1].sum()


# Second derivatives repeat the passes, which is faster than storing all that they compute.
@functools.partial(jax.checkpoint, prevent_cse=False)
def _value_and_grad(safe: Array, chain: Chain) -> tuple[Array, Chain]:
    return cond(safe, blocked_chains.forward_backward, jax.value_and_grad(_blocks_in_logs), chain)
