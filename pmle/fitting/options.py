"""How to search."""

from dataclasses import dataclass
from typing import Any

from pmle.fitting.minibatch import Minibatch
from pmle.fitting.steppers import Transformation

NEWTON_STEPS = 3000
SETTLING_STEPS = 8
"""For the parameters that have no start value, while those that have one are held."""
_WALKING_STEPS = 100_000
_LARGE_STEPS = 20_000
_PASSES = 1000


@dataclass(frozen=True)
class Options:
    """The options of `fit` that bear on the search. None leaves a choice to pmle."""

    optimizer: Any = None
    max_steps: int | None = None
    starts: int | None = None
    seed: int = 0
    batch_size: int | None = None

    @property
    def stepper(self) -> Transformation | None:
        """The steps of the user's optimiser, if there is one."""
        if self.optimizer is None:
            return None
        if self.batch_size is None:
            return Transformation(self.optimizer)
        return Minibatch(self.optimizer, self.batch_size, self.seed)

    def steps(self, *, dense: bool = True) -> int:
        """The most steps for one start."""
        if self.max_steps is not None:
            return self.max_steps
        if isinstance(self.stepper, Minibatch):
            return _PASSES
        if not dense:
            return _LARGE_STEPS
        return NEWTON_STEPS if self.optimizer is None else _WALKING_STEPS
