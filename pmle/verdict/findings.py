"""The verdict on a final point: its status, its findings, and their wording."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from pmle.errors import listing
from pmle.params.layout import Layout

STATUSES = (
    "regular",
    "nonsmooth",
    "boundary",
    "unidentified",
    "diverged",
    "unbounded",
    "unfinished",
    "failed",
)
CONVERGED = STATUSES[:3]

MESSAGES = {
    "kink": (
        "nonsmooth",
        "The maximum is at a kink in {names}, as for a median, so curvature gives no standard "
        "error there. Use pmle.bootstrap or pmle.profile.",
    ),
    "degenerate": (
        "nonsmooth",
        "The objective is not quadratic around its maximum in {names}, so curvature gives no "
        "standard error there. Use pmle.profile or pmle.bootstrap.",
    ),
    "edge": (
        "boundary",
        "The maximum is on the edge of the range of {names}, where no standard error applies. Use "
        "pmle.profile for a one-sided interval, or add a prior to keep the estimate inside.",
    ),
    "wall": (
        "boundary",
        "The maximum is where the data touch the edge of the support, which {names} sets, so no "
        "standard error applies. Use pmle.profile or a parametric bootstrap.",
    ),
    "flat": (
        "unidentified",
        "The data do not determine {names}: other values fit equally well. Remove a redundant "
        "parameter, hold one constant with model.fix, or add a prior.",
    ),
    "runaway": (
        "diverged",
        "The objective levels off as {names} run(s) to infinity, as under separation or at a "
        "limiting family, so there is no finite estimate. Add a prior, or fit the simpler model.",
    ),
    "collapse": (
        "unbounded",
        "The objective grows without limit in {names}, as when a scale collapses onto points that "
        "it fits exactly. Add a prior or a lower bound (pmle.interval), or simplify the model.",
    ),
    "steps": (
        "unfinished",
        "The steps ran out short of a maximum in {names}. Raise max_steps, go on with init=fit, or "
        "use the default optimizer.",
    ),
    "rough": (
        "unfinished",
        "The climb in {names} led to where the latents cannot be integrated out accurately. The "
        "usual cause is a latent's scale running to infinity, as when no group has both outcomes. "
        "Add a prior, or simplify the model.",
    ),
    "kinked": (
        "unfinished",
        "The story has a kink in a continuous latent, so the latent cannot be integrated out and "
        "{names} cannot be trusted. Replace abs, maximum or a Laplace draw around the latent with "
        "something smooth, such as softplus or StudentT.",
    ),
    "stall": (
        "unfinished",
        "Progress stalled short of a maximum in {names}. Check the objective for jumps or lost "
        "precision (pmle.dist is written to keep it), or give a better init.",
    ),
}


@dataclass(frozen=True)
class Finding:
    """Something to know about a fit: a status or a remark, whom it concerns, and the remedy."""

    kind: str
    parameters: tuple[str, ...]
    message: str


def finding(layout: Layout, cause: str, scalars: Iterable[int]) -> Finding:
    """The finding of one of the `MESSAGES` about these scalars."""
    names = tuple(layout.names[i] for i in layout.with_mirrors(scalars))
    kind, message = MESSAGES[cause]
    message = message.replace("run(s)", "run" if len(names) > 1 else "runs")
    return Finding(kind, names, message.replace("{names}", listing(names)))


@dataclass(frozen=True)
class Verdict:
    """A final point and what it is."""

    z: np.ndarray
    value: float
    findings: tuple[Finding, ...] = ()
    root: np.ndarray | None = None
    """Columns whose outer product is the covariance of z; None for a large model."""
    flat: int = 0
    """How many directions leave the objective unchanged."""

    @property
    def status(self) -> str:
        """The gravest status among the findings."""
        kinds = {found.kind for found in self.findings}
        return next((status for status in STATUSES[:0:-1] if status in kinds), "regular")

    def with_findings(self, findings: Iterable[Finding]) -> "Verdict":
        """The same verdict with some more findings after its own."""
        return dataclasses.replace(self, findings=(*self.findings, *findings))

    def named(self, layout: Layout, *kinds: str) -> np.ndarray:
        """Which scalars the findings of these kinds name."""
        names = {
            name for found in self.findings if found.kind in kinds for name in found.parameters
        }
        return np.array([name in names for name in layout.names], bool)


def unfinished(layout: Layout, z: np.ndarray, value: float, cause: str) -> Verdict:
    """The verdict on a point that is no maximum, where no standard error means anything."""
    found = finding(layout, cause, np.flatnonzero(layout.free))
    return Verdict(z, value, (found,), np.zeros((layout.size, 0)))
