"""Hidden Markov models, with the forward algorithm for the likelihood and Viterbi's for paths."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import scan, stop_gradient

from pmle.dist.base import Distribution, Shape, Value, shape_of
from pmle.dist.guards import as_float
from pmle.dist.mixtures import require_family, require_sliceable
from pmle.dist.support import SIMPLEX, Mask, Support, Vectors
from pmle.errors import ModelError
from pmle.numerics import chains
from pmle.numerics.logspace import safe_log


def _log_prob_with_gaps(emission: Distribution, x: Array) -> Array:
    """The log density of the elements of x that are not NaN."""
    seen = ~jnp.isnan(x)
    filled = jnp.where(seen, x, stop_gradient(emission.support.interior()))
    if not emission._support_ndim:
        return jnp.where(seen, emission.log_prob(filled), 0.0)
    if hasattr(emission, "_log_prob_partial"):
        return emission._log_prob_partial(filled, seen)
    partly = jnp.where(seen.any(axis=-1), jnp.nan, 0.0)
    return jnp.where(seen.all(axis=-1), emission.log_prob(filled), partly)


class HiddenMarkov(Distribution):
    """A sequence whose step t is drawn from the `emission` of a hidden Markov state.

    A NaN in a sequence is a gap, so shorter sequences are padded with NaN. Leading axes of the data
    are separate sequences.

    Args:
        initial: The probabilities of the first state, of shape (K,).
        transition: The probabilities of moving from the row's state to the column's, of shape
            (K, K) or (T - 1, K, K).
        emission: The distribution of an observation in each state, with batch shape (K,) or (T, K).

    Example:
        >>> from pmle.dist import Normal
        >>> hmm = HiddenMarkov([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], Normal([0.0, 5.0], 1.0))
        >>> print(hmm.decode([0.1, -0.3, 5.2]))
        [0 0 1]
    """

    ranges = {"initial": SIMPLEX, "transition": SIMPLEX, "emission": None}
    _guards_itself = True
    initial: Value
    transition: Value
    emission: Distribution

    def __init__(self, initial: Value, transition: Value, emission: Distribution) -> None:
        require_family("HiddenMarkov's emission", emission)
        require_sliceable("HiddenMarkov's emission", emission, "write a subclass of Distribution")
        super().__init__(initial=initial, transition=transition, emission=emission)
        first, moves, batch = shape_of(initial), shape_of(transition), emission.batch_shape
        if len(first) != 1 or len(moves) > 3 or moves[-2:] != first * 2:
            raise ModelError(
                "HiddenMarkov needs initial (K,) and transition (K, K) or (T-1, K, K), "
                f"not {first} and {moves}"
            )
        if len(batch) > 2 or batch[-1:] != first:
            raise ModelError(
                f"HiddenMarkov has {first[0]} states, so its emission must be batched "
                f"({first[0]},) or (T, {first[0]}), not {batch}"
            )
        self._length(None)

    @property
    def batch_shape(self) -> Shape:
        return ()

    @property
    def _support_ndim(self) -> int:  # type: ignore[override]
        return 1 + self.emission._support_ndim

    @property
    def _outcomes(self) -> str | None:  # type: ignore[override]
        return self.emission._outcomes

    @property
    def event_shape(self) -> Shape:
        length = self._length(None)
        if length is None:
            raise ModelError(
                "this HiddenMarkov has no length of its own: give sample() the shape (T,), "
                "or give it a transition or emission with a time axis"
            )
        return (length, *self.emission.event_shape)

    @property
    def support(self) -> Support:
        return Vectors(discrete=self.emission.discrete)

    def _valid(self) -> Mask:
        return SIMPLEX.contains(self.initial) & SIMPLEX.contains(self.transition).all()

    def _length(self, seen: int | None) -> int | None:
        """Return the number of steps, if the data's length `seen` or any argument gives it."""
        moves, batch = shape_of(self.transition), self.emission.batch_shape
        lengths = {
            "the sequence": seen,
            "the transition": moves[0] + 1 if len(moves) == 3 else None,
            "the emission": batch[0] if len(batch) == 2 and batch[0] != 1 else None,
        }
        known = {name: length for name, length in lengths.items() if length is not None}
        if len(set(known.values())) > 1:
            told = ", ".join(f"{name} is for {length} steps" for name, length in known.items())
            raise ModelError(f"HiddenMarkov's lengths disagree: {told}")
        return next(iter(known.values()), None)

    def _evidence(self, x: Array) -> Array:
        """log p(x[t] | state), of shape (K, T), and 0 at a gap."""
        self._length(len(x))
        emission = self.emission
        if emission._support_ndim or len(emission.batch_shape) > 1:
            return _log_prob_with_gaps(emission, x[:, None]).T
        # With time on the last axis, XLA vectorises along it and not along the few states.
        each = jax.tree.map(lambda array: array[:, None], emission._broadcast(emission.batch_shape))
        return _log_prob_with_gaps(each, x)

    def _transitions(self, length: int) -> Array:
        return jnp.broadcast_to(self.transition, (length - 1, *self.transition.shape[-2:]))

    def _over_sequences(self, method: Callable[["HiddenMarkov", Array], Array], x: Value) -> Array:
        family, x = self._as_arrays(), as_float(x)
        if x.ndim < self._support_ndim or x.shape[-self._support_ndim] == 0:
            raise ModelError(f"HiddenMarkov needs a sequence, but got shape {x.shape}")

        def one(sequence: Array) -> Array:
            return method(family, family._evidence(sequence))

        for _ in range(x.ndim - self._support_ndim):
            one = jax.vmap(one)
        return one(x)

    def _log_likelihood(self, evidence: Array) -> Array:
        """The log-likelihood of one sequence."""
        return chains.log_likelihood(self.initial, self.transition, evidence)

    def log_prob(self, x: Value) -> Array:
        return self._over_sequences(HiddenMarkov._log_likelihood, x)

    def _log_prob_partial(self, x: Array, seen: Array) -> Array:
        """The marginal log density of the steps of x that are `seen`."""
        return self.log_prob(jnp.where(seen, x, jnp.nan))

    def smooth(self, x: Value) -> Array:
        """p(state[t] | the whole sequence), of shape (T, K)."""

        def smooth(family: HiddenMarkov, evidence: Array) -> Array:
            # The derivative of the log-likelihood in a log emission is that state's posterior.
            forward = functools.partial(chains.stepwise, family.initial, family.transition)
            total, probs = jax.value_and_grad(forward)(evidence)
            return jnp.where(jnp.isfinite(total), probs / probs.sum(axis=0), jnp.nan).T

        return self._over_sequences(smooth, x)

    def decode(self, x: Value) -> Array:
        """The most probable path of states (Viterbi's), or all -1 for an impossible sequence."""

        def advance(best: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            paths = (best - best.max())[:, None] + inputs[1]
            return paths.max(axis=0) + inputs[0], paths.argmax(axis=0)

        def decode(family: HiddenMarkov, evidence: Array) -> Array:
            moves = safe_log(family._transitions(evidence.shape[1]))
            first = safe_log(family.initial) + evidence[:, 0]
            best, origins = scan(advance, first, (evidence.T[1:], moves))
            last = best.argmax()
            _, path = scan(lambda state, origin: (origin[state],) * 2, last, origins, reverse=True)
            return jnp.where(jnp.isfinite(best.max()), jnp.append(path, last), -1)

        return self._over_sequences(decode, x)

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        """Sequences. With no time axis in the arguments, the last entry of `shape` is T."""
        length = self._length(None)
        if length is None:
            length, shape = (shape[-1], shape[:-1]) if shape else (self.event_shape[0], ())
        first, later, emit = jax.random.split(key, 3)

        def advance(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            state = jax.random.categorical(inputs[0], safe_log(inputs[1])[state])
            return state, state

        start = jax.random.categorical(first, safe_log(self.initial), shape=shape)
        keys = jax.random.split(later, length - 1)
        _, rest = scan(advance, start, (keys, self._transitions(length)))
        states = jnp.moveaxis(jnp.concatenate([start[None], rest]), 0, -1)
        draws = self.emission._broadcast((length, len(self.initial))).sample(emit, shape)
        index = states.reshape(states.shape + (1,) * self._support_ndim)
        return jnp.take_along_axis(draws, index, axis=states.ndim).squeeze(states.ndim)
