"""The verdict on a final point: its status, its findings, and their wording."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum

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
"""These run from the mildest to the gravest, and a verdict has the gravest that it has found."""
CONVERGED = STATUSES[:3]
"""The statuses under which the estimates are a maximum."""


class Cause(Enum):
    """Why a point is not a regular maximum. Each value is a status and a message for the user."""

    KINK = (
        "nonsmooth",
        "The maximum is at a kink in {names}, as for a median, so curvature gives no standard "
        "error there. Use pmle.bootstrap or pmle.profile.",
    )
    STEP = (
        "nonsmooth",
        "The objective changes in steps as {names} move(s), as for a change point. The estimate is "
        "the middle of the best step, and curvature gives no standard error. Use pmle.bootstrap.",
    )
    NOT_QUADRATIC = (
        "nonsmooth",
        "The objective is not quadratic around its maximum in {names}, so curvature gives no "
        "standard error there. Use pmle.profile or pmle.bootstrap.",
    )
    ROUGH = (
        "nonsmooth",
        "The curvature in {names} holds only very near the maximum, as when a table is "
        "interpolated linearly, so it gives no standard error. Use pmle.profile, or a spline.",
    )
    AT_BOUND = (
        "boundary",
        "The maximum is on the edge of the range of {names}, where no standard error applies. Use "
        "pmle.profile for a one-sided interval, or add a prior to keep the estimate inside.",
    )
    SUPPORT_EDGE = (
        "boundary",
        "The maximum is where the data touch the edge of the support, or a family's argument "
        "the edge of its range. That is set by {names}, so no standard error applies. "
        "Use pmle.profile or a parametric bootstrap.",
    )
    FLAT = (
        "unidentified",
        "The data do not determine {names}: other values fit equally well. Remove a redundant "
        "parameter, hold one constant with model.fix, or add a prior.",
    )
    DIVERGENCE = (
        "diverged",
        "The objective levels off as {names} run(s) to infinity, as under separation or at a "
        "limiting family, so there is no finite estimate. Add a prior, or fit the simpler model.",
    )
    CONSTANT_GROUPS = (
        "diverged",
        "No group's outcome varies, so the objective rises for ever with the spread of the groups' "
        "effects, and {names} cannot be estimated. Fit one row a group, or add a prior.",
    )
    COLLAPSE = (
        "unbounded",
        "The objective grows without limit in {names}, as when a scale collapses onto points that "
        "it fits exactly. Add a prior or a lower bound (pmle.interval), or simplify the model.",
    )
    OUT_OF_STEPS = (
        "unfinished",
        "The steps ran out short of a maximum in {names}. Raise max_steps, go on with init=fit, or "
        "use the default optimizer.",
    )
    INEXACT_INTEGRAL = (
        "unfinished",
        "The climb in {names} led to where the latents cannot be integrated out accurately. The "
        "usual cause is a latent's scale running far out, as when few groups have both outcomes. "
        "Add a prior, or simplify the model.",
    )
    KINKED_INTEGRAND = (
        "unfinished",
        "The story has a kink in a continuous latent, so the latent cannot be integrated out and "
        "{names} cannot be trusted. Replace abs, maximum or a Laplace draw around the latent with "
        "something smooth, such as softplus or StudentT.",
    )
    NOISE = (
        "unfinished",
        "The function is too noisy for its derivatives to locate a maximum in {names}.",
    )
    WRONG_DERIVATIVES = (
        "unfinished",
        "The model's derivatives in {names} disagree with its values. Tighten the tolerance of any "
        "solver, and check any custom_vjp, custom_jvp or stop_gradient.",
    )
    TOO_MANY_STEPS = (
        "unfinished",
        "The climb in {names} led to where a loop in the model takes ever more steps, as a solver "
        "does on a stiff problem. Add a prior, bound the parameters, or use an implicit solver.",
    )
    NO_PROGRESS = (
        "unfinished",
        "Progress stalled short of a maximum in {names}. Check the objective for jumps or lost "
        "precision (pmle.dist is written to keep it), or give a better init. A jnp.where has no "
        "derivative where the branch that it does not take is NaN, so keep both branches finite. "
        "Nor has the root of a value that is clipped at 0, so clip it at 1e-300.",
    )


@dataclass(frozen=True)
class Finding:
    """Something to know about a fit, as listed in `fit.findings`.

    Attributes:
        kind: a status such as "boundary", or the name of a remark such as "multimodal".
        parameters: the flat names of the parameters that it concerns, such as "b[1]".
        message: what was found and what to do about it, in words.

    >>> import pmle
    >>> fit = pmle.fit(pmle.iid(pmle.dist.Bernoulli), [0, 0, 0])
    >>> [(found.kind, found.parameters) for found in fit.findings]
    [('boundary', ('prob',))]
    """

    # Saved fits hold these fields in this order.
    kind: str
    parameters: tuple[str, ...]
    message: str


def finding(layout: Layout, cause: Cause, scalars: Iterable[int]) -> Finding:
    """The finding that blames this cause on the scalars at these positions."""
    names = tuple(layout.names[i] for i in layout.with_mirrors(scalars))
    kind, message = cause.value
    message = message.replace("(s)", "" if len(names) > 1 else "s")
    return Finding(kind, names, message.replace("{names}", listing(names)))


def findings_from(layout: Layout, masks: Mapping[Cause, np.ndarray]) -> tuple[Finding, ...]:
    """One finding for each cause whose mask marks any scalar."""
    marked = {cause: np.flatnonzero(mask) for cause, mask in masks.items() if mask.any()}
    return tuple(finding(layout, cause, scalars) for cause, scalars in marked.items())


@dataclass(frozen=True)
class Verdict:
    """A final point, the loss there, and what kind of point it is."""

    z: np.ndarray
    value: float
    findings: tuple[Finding, ...] = ()
    root: np.ndarray | None = None
    """A matrix R with R R' the covariance of z. It is None if the Hessian was not formed."""
    flat: int = 0
    """How many directions leave the objective unchanged."""
    equivalents: tuple[np.ndarray, ...] = ()
    """Other points that fit equally well, a short way off in random ones of those directions."""
    rivals: tuple[np.ndarray, ...] = ()
    """The other maxima that the search found within a few nats."""

    @property
    def status(self) -> str:
        """The gravest status among the findings."""
        kinds = {found.kind for found in self.findings}
        return next((status for status in STATUSES[:0:-1] if status in kinds), "regular")

    def with_findings(self, findings: Iterable[Finding]) -> "Verdict":
        """The same verdict with some more findings after its own."""
        return dataclasses.replace(self, findings=(*self.findings, *findings))

    def named(self, layout: Layout, *kinds: str) -> np.ndarray:
        """A mask of the scalars that the findings of these kinds name."""
        names = {
            name for found in self.findings if found.kind in kinds for name in found.parameters
        }
        return np.array([name in names for name in layout.names], bool)


def unfinished(layout: Layout, z: np.ndarray, value: float, cause: Cause) -> Verdict:
    """The verdict on a point that is no maximum, where no standard error means anything."""
    found = finding(layout, cause, np.flatnonzero(layout.free))
    return Verdict(z, value, (found,), np.zeros((layout.size, 0)))
