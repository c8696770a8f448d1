"""The options of a search, and its default budgets."""

from dataclasses import dataclass, field

import numpy as np
import optax

from pmle.fitting.search.minibatch import Minibatch
from pmle.optimize.steps import OptaxStepper
from pmle.optimize.trust_region import TrustRegion

LARGEST_DENSE = 500
"""The most free coordinates for which a fit forms the Hessian."""
NEWTON_STEPS = 3000
"""The default budget of one Newton climb. Most need tens, but a curved valley needs far more."""
SETTLING_STEPS = 8
"""The Newton steps for parameters that have no start value, while those that have one are held."""
_OPTAX_STEPS = 100_000
"""The default budget of a user's optimiser, whose first-order steps are cheap and short."""
_LARGE_STEPS = 20_000
"""The default budget of a climb in a model whose Hessian is not formed."""
_MINIBATCH_PASSES = 1000
"""The default budget of a climb on minibatches, in passes over the data."""


@dataclass(frozen=True)
class Options:
    """The options of `fit` that bear on the search. None leaves a choice to pmle."""

    optimizer: optax.GradientTransformation | None = None
    max_steps: int | None = None
    starts: int | None = None
    seed: int = 0
    batch_size: int | None = None
    refit: bool = False
    """Whether the start is a fit to nearly the same problem, so that no subsample is tried."""
    rivals: tuple[np.ndarray, ...] = field(default=(), compare=False)
    """The rival maxima of an earlier stage of the fit, which are climbed beside the `starts`."""

    @property
    def stepper(self) -> OptaxStepper | None:
        """The steps of the user's optimiser; None if pmle takes its own."""
        if self.optimizer is None or isinstance(self.optimizer, TrustRegion):
            return None
        if self.batch_size is None:
            return OptaxStepper(self.optimizer)
        return Minibatch(self.optimizer, self.batch_size, self.seed)

    def is_dense(self, size: int) -> bool:
        """Whether to form the Hessian of this many coordinates."""
        return size <= LARGEST_DENSE or self.refit or isinstance(self.optimizer, TrustRegion)

    def steps(self, *, dense: bool = True) -> int:
        """The most steps for one start."""
        if self.max_steps is not None:
            return self.max_steps
        if isinstance(self.stepper, Minibatch):
            return _MINIBATCH_PASSES
        if not dense:
            return _LARGE_STEPS
        return NEWTON_STEPS if self.stepper is None else _OPTAX_STEPS


REFIT = Options(starts=1, refit=True)
"""One climb, from the estimates of a fit to nearly the same problem."""
