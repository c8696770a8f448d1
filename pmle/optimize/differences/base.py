"""The interface of finite differences that stand in for a loss's missing derivatives."""

from abc import ABC, abstractmethod

import numpy as np


class Differences(ABC):
    """The derivatives of one loss. They remember their last steps, as a guess for the next."""

    @abstractmethod
    def value(self, z: np.ndarray) -> float:
        """The loss alone."""

    @abstractmethod
    def derivatives(
        self, z: np.ndarray, basis: np.ndarray | None = None, *, rough: bool = False
    ) -> tuple[np.ndarray, ...]:
        """The loss, its gradient and, given a basis, the Hessian times that basis.

        `rough` says that a few digits will do.
        """

    def hessian_times(self, z: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """The Hessian times each of any number of columns."""
        return self.derivatives(z, directions)[2]

    def noise(self, z: np.ndarray) -> float:
        """The scatter of the loss about a smooth curve near z, if the steps depend on that."""
        return 0.0

    def rounding(self) -> float:
        """The noise in the last loss, as far as it has been measured."""
        return 0.0
