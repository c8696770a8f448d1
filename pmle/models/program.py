"""A model's log-likelihood as JAX code, and the compiled code that equal graphs share."""

import copy
import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from pmle.models.tracing.modes import Modes, has_own_rules
from pmle.models.tracing.traced import Fingerprint, Memo, Traced
from pmle.numerics.arrays import Params, PyTree
from pmle.numerics.compiling import jit, jit_for_few_runs, jit_for_many_runs
from pmle.params.layout import Layout

_MOST_PROGRAMS = 192
"""How many of the most recently used programs keep their compiled code."""
_MOST_FUNCTIONS = 32
"""How many compiled functions a program keeps. Each new optimiser object adds one."""

Function = Callable[..., PyTree]

_programs = Memo(_MOST_PROGRAMS)
_TRACING = threading.RLock()
"""JAX traces a custom derivative at its first use, and fails if two threads do so at once."""


def shared(key: Hashable) -> Memo:
    """What has been worked out or compiled for all programs that have this key."""
    return _programs.get(key, lambda: Memo(_MOST_FUNCTIONS))


class Graphs(NamedTuple):
    """A model's traced functions. As a pytree, its leaves are the model's constants."""

    constrain: Traced
    """From the free coordinates to the parameters. Fixed values are its constants."""
    log_prior: Traced | None
    function: Traced
    expected_rows: Traced | None = None
    """In an extended likelihood, the mean of the Poisson number of rows."""

    def fingerprints(self) -> list[Fingerprint]:
        """What tells the user's own functions from any others."""
        return [traced.fingerprint for traced in self[1:] if traced is not None]


class Program(ABC):
    """The part of a `Problem` that does not depend on the data's values.

    Programs of one class and `key` share their compiled code, and differ only in their constants.
    """

    mixes: bool = False
    """Whether it is known to have latents or mixtures, and so perhaps several optima."""
    may_mix: bool = False
    """Whether it adds up exponentials, as a mixture written by hand does."""
    by_hand: bool = False
    """Whether the user wrote some of its terms, as opposed to only naming families."""
    points: int = 1
    """The quadrature points a dimension in any integral."""
    effort: int = 1
    """About how many times a row is evaluated for one term."""
    slow_to_compile: bool = False
    """Whether it sums or integrates over shared latents, which takes seconds to compile."""
    loops: bool = False
    """Whether it loops over the steps of sequences, which makes second derivatives slow to run."""
    wide: bool = False
    """Whether a derivative takes so much memory that they should be taken one at a time."""
    traceable: bool = True
    """Whether `terms` is JAX code. If not, the rows give them: a `Marginal` does, or NumPy."""
    highest_derivative: int = 2
    """How many times `terms` may be differentiated."""

    def __init__(self, layout: Layout, graphs: Graphs, key: Hashable) -> None:
        self.layout, self.graphs = layout, graphs
        self.shared = shared((type(self), tuple(layout.blocks), key))

    @property
    def has_prior(self) -> bool:
        """Whether the model has a prior of any kind."""
        return self.graphs.log_prior is not None

    @property
    def is_extended(self) -> bool:
        """Whether the number of rows is Poisson, and so a part of the likelihood."""
        return self.graphs.expected_rows is not None

    def expected_rows(self, params: Params) -> jax.Array:
        """The mean number of rows, in an extended likelihood."""
        assert self.graphs.expected_rows is not None
        return self.graphs.expected_rows(params)

    def with_count(self, params: Params, terms: jax.Array) -> jax.Array:
        """The terms, each with its log(expected_rows) if the likelihood is extended."""
        return terms + jnp.log(self.expected_rows(params)) if self.is_extended else terms

    def constrain(self, z: jax.Array) -> Params:
        """The named parameters at the free coordinates z."""
        return self.graphs.constrain(z)

    def log_prior(self, params: Params) -> jax.Array:
        """The declared priors plus the model's own `log_prior`."""
        return jnp.zeros(()) if self.graphs.log_prior is None else self.graphs.log_prior(params)

    @abstractmethod
    def terms(self, params: Params, arrays: PyTree) -> jax.Array:
        """The vector of log-likelihood terms."""

    def joint_terms(self, params: Params, centre: Params, arrays: PyTree) -> jax.Array:
        """The terms with any continuous latents at their mode, in place of being integrated out.

        They and their first three derivatives need be exact only where `params` is `centre`.
        """
        return self.terms(params, arrays)

    @abstractmethod
    def is_linear(self) -> bool:
        """Whether its graph shows a generalised linear or mixed model, or a mixture of those."""

    @abstractmethod
    def modes_of_terms(self) -> Modes:
        """The derivatives that the user's function has, in parameters and continuous latents."""

    def modes(self) -> Modes:
        """The derivatives that JAX can take of the whole log-joint."""

        def find() -> Modes:
            others = filter(None, (self.graphs.log_prior, self.graphs.expected_rows))
            return self.modes_of_terms().combined(*(each.differentiability() for each in others))

        return self.shared.get("modes", find)

    @property
    def has_own_rules(self) -> bool:
        """Whether the user's code has a say in its derivatives, which may then be wrong."""
        jaxpr = self.graphs.function.structure.jaxpr
        return self.shared.get("own rules", lambda: has_own_rules(jaxpr))

    @property
    def has_hessian(self) -> bool:
        """Whether compiled code can differentiate it twice, as a batch of fits must."""
        return self.traceable and self.modes().order == 2

    def using(self, graphs: Graphs) -> Self:
        """The same program with other constants, and with nothing that holds on to the model."""
        other = copy.copy(self)
        other.graphs = graphs
        return other

    def laid_out(self, layout: Layout, constrain: Traced, log_prior: Traced | None) -> Self:
        """The same terms, with other scalars free or with other values for those that are not."""
        other = copy.copy(self)
        other.layout = layout
        other.graphs = self.graphs._replace(constrain=constrain, log_prior=log_prior)
        return other

    def for_gradient(self) -> Self:
        """The same program for first derivatives only, which may have a smaller graph."""
        return self.to_order(1)

    def to_order(self, order: int) -> Self:
        """The same program, whose derivatives are exact up to at least this order."""
        other = copy.copy(self)
        other.highest_derivative = order
        return other

    def compiled(self, function: Function, *static: Hashable) -> Function:
        """`function(program, *static, ...)` as a compiled program."""
        return self._jitted(jit_for_many_runs if self.mixes else jit, function, static)

    def compiled_for_many(self, function: Function, *static: Hashable) -> Function:
        """Like `compiled`, for code that many problems will run, and that repays optimising."""
        return self._jitted(jit_for_many_runs, function, static)

    def compiled_for_few(self, function: Function, *static: Hashable) -> Function:
        """Like `compiled`, for code that passes over the rows only once."""
        return self._jitted(jit_for_few_runs, function, static)

    def traced_once(self, function: Function, *static: Hashable) -> Function:
        """`function(program, *static, ...)` for compiled code, which may call it many times."""
        return self._jitted(jax.jit, function, static)

    def _jitted(
        self, jit: Callable[[Function], Function], function: Function, static: tuple[Hashable, ...]
    ) -> Function:
        def make() -> Function:
            blank = self.using(jax.tree.map(lambda _: 0, self.graphs))

            def run(graphs: Graphs, *arguments: PyTree) -> PyTree:
                with _TRACING:
                    return function(blank.using(graphs), *static, *arguments)

            run.__name__ = function.__name__
            return jit(run)

        return functools.partial(self.shared.get((jit, function, *static), make), self.graphs)
