"""Tell apart the directions in which a stationary point is not quadratic.

Pull them gently towards the origin, and let go by degrees. What never stops moving has its optimum
at infinity. Then push what is left: what follows at no cost is unidentified.
"""

import numpy as np

from pmle.optimize.driver import Driver
from pmle.optimize.steps import RidgePenalty
from pmle.params.transforms import link_slope
from pmle.verdict.findings import Verdict, finding
from pmle.verdict.regular import FLAT, Quadratic, holds, principal_in

_STEPS = 300
_PULLS = (1e-1, 1e-3, 1e-5)
_PUSH = 1e-4
GAIN = 1e-7
"""An improvement that sends the verdict back to climbing."""


class WeakDirections:
    """The analysis of one stationary point, in a basis of coordinates scaled by their widths."""

    def __init__(self, driver: Driver, z: np.ndarray, basis: np.ndarray) -> None:
        self.driver, self.layout, self.basis = driver, driver.layout, basis
        self.point = self.best = driver.evaluate(z, basis)
        self.firm, self.weak = self._split()

    def _split(self) -> tuple[np.ndarray, np.ndarray]:
        """Quadratic directions, of unit curvature, and orthonormal others, in the basis."""
        z, basis = self.point.z, self.basis
        curvatures, axes = principal_in(self.driver, z, basis, self.point.hessian)
        unit = axes / np.sqrt(np.maximum(curvatures, 1e-300))

        def quadratic(k: int) -> bool:
            grad = self.point.grad @ unit[:, [k]]
            local = Quadratic(basis @ unit[:, [k]], grad, abs(grad[0]))
            return curvatures[k] > FLAT and holds(self.driver.objective, self.point, local)

        firm = np.array([quadratic(k) for k in range(len(curvatures))], bool)
        return unit[:, firm], axes[:, ~firm]

    def _tethered(self, z: np.ndarray, anchor: np.ndarray, stiffness: float) -> np.ndarray:
        """The best point while a spring pulls the weak directions towards `anchor`."""
        tether = RidgePenalty(np.sqrt(stiffness) * self.weak.T, self._coordinates(anchor - z))
        z = self.driver.newton(z, _STEPS, self.basis, tether).z
        if (level := self.driver.objective.value(z)) < self.best.value - GAIN:
            self.best = self.best._replace(z=z, value=level)
        return z

    def _coordinates(self, move: np.ndarray) -> np.ndarray:
        return move @ (self.basis != 0) / self.basis.sum(axis=0)

    def _distance(self, z: np.ndarray) -> float:
        return float(np.linalg.norm(self._coordinates(z) @ self.weak))

    def _link_slopes(self, z: np.ndarray) -> np.ndarray:
        """How each scalar's log, logit or value moves for a width in each coordinate."""
        layout = self.layout
        slopes = link_slope(layout.values(z), layout.low, layout.high)[:, None]
        return np.nan_to_num(slopes * layout.derivatives(z, self.basis), posinf=0, neginf=0)

    def _link_move(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        move = self.layout.links(end) - self.layout.links(start)
        return np.where(self.layout.free, np.nan_to_num(move, posinf=1e3, neginf=-1e3), 0.0)

    def _pull(self) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        """The path as the pull fades; the side each scalar runs to; and the running directions."""
        layout, z = self.layout, self.point.z
        reach = max(self._distance(z), 0.1)
        path = []
        for pull in _PULLS:
            path.append(z := self._tethered(z, np.zeros_like(z), pull / reach**2))
        before, after = (self._coordinates(path[k + 1] - path[k]) for k in (0, 1))
        onward = self._distance(path[2]) > self._distance(path[1]) + 1e-3
        running = onward & _persists(before, after)
        if not running.any():
            return path, np.zeros(layout.count), np.zeros((0, len(after)))

        slopes = self._link_slopes(path[1])
        units = np.linalg.norm(slopes, axis=1) + 1e-300
        before, last = (self._link_move(path[k], path[k + 1]) / units for k in (0, 1))
        sides = np.sign(last) * _persists(before, last)
        rows = slopes[sides != 0] / units[sides != 0, None]
        # A gap that closes, or a matrix that turns singular, moves no single scalar far.
        unseen = running & ~(np.abs(rows) > 1e-3).any(axis=0)
        spent = unseen & (np.abs(slopes / units[:, None]).max(axis=0) < 0.1)
        self.closing = layout.owners[(self.basis[:, spent] != 0).any(axis=1)]
        return path, sides, np.vstack([rows, np.eye(len(after))[unseen]])

    def _push(
        self, directions: np.ndarray, units: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, int]:
        """The scalars that move for free, those that resist, and how many directions are free."""
        z, count = self.point.z, directions.shape[1]
        free, stiff = np.zeros(self.layout.count, bool), np.zeros(self.layout.count, bool)
        rng, refusals = np.random.default_rng(0), []
        for mix in np.linalg.qr(rng.standard_normal((count, min(count, 3))))[0].T:
            move = 0.3 * directions @ mix
            ends = [self._tethered(z, z + sign * self.basis @ move, _PUSH) for sign in (1, -1)]
            gaps = [
                (sign * move - self._coordinates(end - z)) @ directions
                for sign, end in zip((1, -1), ends, strict=True)
            ]
            end, gap = min(zip(ends, gaps, strict=True), key=lambda pair: np.linalg.norm(pair[1]))
            if np.linalg.norm(gap) > 0.1:
                refusals.append(gap)
                stiff |= np.abs(self._link_slopes(z) @ directions @ gap) > 0.03 * units
            free |= np.abs(self._link_move(z, end)) > 1e-4 * units
        resisting = np.linalg.matrix_rank(np.array(refusals), tol=0.1) if refusals else 0
        return free & ~stiff & (resisting < count), stiff, count - int(resisting)

    def verdict(self) -> Verdict:
        """What the point is. If `best` has moved meanwhile, it is no maximum at all."""
        layout, z, root = self.layout, self.point.z, self.basis @ self.firm
        if not self.weak.size:
            return Verdict(z, self.point.value, (), root)
        self.closing = np.zeros(0, int)
        path, sides, running = self._pull()
        bound = np.where(sides > 0, layout.high, layout.low)
        edge, away = (sides != 0) & np.isfinite(bound), (sides != 0) & ~np.isfinite(bound)
        units = np.linalg.norm(self._link_slopes(path[0]), axis=1) + 1e-300
        if edge.any():
            edge |= (
                layout.free & ~away & (np.linalg.norm(self._link_slopes(z), axis=1) < 1e-4 * units)
            )
        edge[self.closing] = True

        rest = self.weak @ _unmoved(running @ self.weak)
        if away.any() and rest.size:
            # What is flat only at infinity belongs to the divergence.
            curvatures, axes = np.linalg.eigh(
                self.driver.evaluate(path[0], self.basis @ rest).hessian
            )
            away |= self._push(rest @ axes[:, curvatures > 1e-6], units)[0] & ~edge
            rest = rest @ axes[:, curvatures <= 1e-6]
        level, stiff, flat = self._push(rest, units)
        level &= ~edge & ~away
        causes = {"degenerate": stiff & ~edge & ~away, "edge": edge, "flat": level, "runaway": away}
        findings = [
            finding(layout, cause, np.flatnonzero(on)) for cause, on in causes.items() if on.any()
        ]
        if not findings:
            weak = layout.owners[
                np.abs(self.basis @ self.weak).max(axis=1) > 0.1 * self.basis.sum(axis=1)
            ]
            findings = [finding(layout, "degenerate", weak)]

        exact = layout.to_edge(z, np.where(np.isfinite(bound), sides, 0))
        if (value := self.driver.objective.value(exact)) > self.point.value + 1e-9:
            exact, value = z, self.point.value
        return Verdict(exact, value, tuple(findings), root, flat if level.any() else 0)


def _persists(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Which moves did not shrink. Towards a finite optimum they shrink with the pull, 100-fold."""
    size = np.abs(after)
    return (
        (before * after > 0) & (size > 0.4 * np.abs(before)) & (size > max(1e-3, 1e-2 * size.max()))
    )


def _unmoved(rows: np.ndarray) -> np.ndarray:
    """Orthonormal directions that none of the rows responds to."""
    _, sizes, axes = np.linalg.svd(np.vstack([rows, np.zeros(rows.shape[1])]))
    return axes[np.count_nonzero(sizes > 1e-2) :].T
