"""A quantity that is worked out from each fit that it is asked of, as a prediction is."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse
from jax import Array

from pmle.fitting.estimation import Estimation
from pmle.numerics.arrays import Params


@dataclass(frozen=True, kw_only=True, eq=False)
class Derived:
    """A function of one fit's parameters, with all that an interval or a test needs to know."""

    function: Callable[[Params], Array]
    """JAX code that gives one array, in the shape that the user is to see."""
    names: list[str]
    """The label of each entry of that array, in C order."""
    sums: Callable[[Params], Array] | None = None
    """If the entries are differences, the sums of the same terms. They show what has cancelled."""
    low: float | np.ndarray = -np.inf
    high: float | np.ndarray = np.inf
    """The range that intervals stay in, for all the entries or for each of the flat ones."""
    effects_spread: np.ndarray | scipy.sparse.csr_array | None = None
    """A row for each flat entry. Its outer product is the covariance that is left if the parameters
    are known, which comes from random effects."""
    known: np.ndarray | np.bool_ = np.False_
    """Scalars that have no error, and that the delta method may take as known."""
    null: float | None = None
    """The value to test against if the user names none."""
    notes: tuple[str, ...] = ()


class Derivable(ABC):
    """A value of the option `of` that needs the fit before it is a function of the parameters."""

    @abstractmethod
    def derived(self, estimation: Estimation) -> Derived:
        """The quantity for this fit."""
