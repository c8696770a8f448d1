"""One climb from one start, with the user's optimiser or the cheapest of pmle's own."""

import numpy as np

from pmle.fitting.search.options import SETTLING_STEPS, Options
from pmle.optimize.driver import Driver, Point
from pmle.optimize.rounds import run_in_rounds
from pmle.optimize.steps import OptaxStepper
from pmle.verdict.regular import NEGLIGIBLE, regular_verdict, whiten

_COSTLY_WORK = 5e5
"""In operations. A Hessian beyond this is worth replacing by BFGS steps."""
_FEWEST_FOR_BFGS = 4
"""With fewer coordinates than this, a Hessian costs little more than a gradient."""
_FEWEST_DIFFERENCES = 8
"""With fewer coordinates than this, Newton's method on differences is about as quick as BFGS."""
_BFGS_ROUNDS, _LEAST_BFGS_GAIN = 8, 1e-6
"""After this many rounds of BFGS, or one that gains fewer nats, Newton's method does the rest."""
_TRIAL_STEPS = 200
"""A climb pauses after this many Newton steps. If no other does better, its verdict takes it on."""


class Climber:
    """The climbs of one search."""

    def __init__(self, driver: Driver, options: Options) -> None:
        self.driver, self.stepper, self.steps = driver, options.stepper, options.steps()
        self.unrestricted = self.stepper is None and options.max_steps is None
        """Whether the user left both the optimiser and its budget to pmle."""
        self.costly = driver.objective.cost * driver.size > _COSTLY_WORK
        self._first_steps = _TRIAL_STEPS if self.unrestricted else self.steps

    def first(self, z: np.ndarray, given: np.ndarray) -> Point:
        """Climb from z. Parameters with no start value go first, so as not to mislead the rest."""
        if not (self.unrestricted and given.any() and not given.all()):
            return self.climb(z)
        settled = self.driver.newton(z, SETTLING_STEPS, np.eye(len(z))[:, ~given])
        point = self.climb(settled.z)
        return point._replace(trace=settled.trace[:-1] + point.trace)

    def climb(self, z: np.ndarray) -> Point:
        """Climb from z with the user's optimiser, or else with the cheapest of pmle's own."""
        if self.stepper is not None:
            return self._with_optax(z, self.stepper)
        costly = self.costly and not self.driver.objective.cheap_hessian
        slow = costly and self.driver.size >= _FEWEST_FOR_BFGS
        if self.unrestricted and (slow or self._differences_many()):
            return self._with_bfgs(z)
        return self.driver.newton(z, self._first_steps)

    def _differences_many(self) -> bool:
        """Whether each Hessian takes so many gradients that BFGS is quicker."""
        return not self.driver.objective.exact and self.driver.size >= _FEWEST_DIFFERENCES

    def _with_optax(self, z: np.ndarray, stepper: OptaxStepper) -> Point:
        """Climb with the user's optimiser, on z itself and with no preconditioning."""
        driver = self.driver
        if (point := driver.evaluate(z)).value == np.inf:
            return point

        def decrement_at(z: np.ndarray) -> float:
            local = whiten(driver, driver.evaluate(z), np.eye(len(z)))[1]
            return np.inf if local is None else float(local.distance)

        z, trace, stopped = run_in_rounds(driver, stepper, z, self.steps, decrement_at)
        return driver.evaluate(z)._replace(trace=tuple(trace), stopped=stopped)

    def _with_bfgs(self, z: np.ndarray) -> Point:
        """Climb by rounds of BFGS, each preconditioned by one Hessian, and then by Newton steps."""
        driver = self.driver
        trace: list[float] = []
        for _ in range(_BFGS_ROUNDS):
            point = driver.evaluate(z)
            root, local = whiten(driver, point, np.eye(len(z)))
            if local is not None and local.distance < NEGLIGIBLE and regular_verdict(driver, point):
                if self.costly and driver.objective.exact:
                    return point._replace(trace=(*trace, point.value), stopped=True)
                # The Hessian is cheap enough to take at the maximum itself, for its last digits.
                z = z - local.root @ local.grad
                break
            if not (point.value < np.inf and np.abs(point.hessian.diagonal()).min() > 0):
                break
            z, losses = driver.bfgs(z, root)
            trace += losses[:-1]
            if losses[-1] > point.value - _LEAST_BFGS_GAIN:
                break
        point = driver.newton(z, self._first_steps)
        return point._replace(trace=(*trace, *point.trace))
