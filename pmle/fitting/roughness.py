"""Remark on the noise of a model that runs other people's code, and on its exceptions."""

from collections.abc import Iterator

import numpy as np

from pmle.errors import described
from pmle.fitting.evaluate.objective import ModelObjective
from pmle.numerics import callbacks
from pmle.verdict.findings import Finding, Verdict

_HARMLESS, _HARMLESS_SHARE = 1e-8, 1e-13
"""In nats, and as a share. Less noise than their sum leaves four digits in a standard error."""


def about_noise(objective: ModelObjective, verdict: Verdict) -> Iterator[Finding]:
    """The remarks on a model with numeric derivatives, from a look around its estimates."""
    if objective.exact or not objective.size:
        return
    with callbacks.failures() as errors:
        noise = objective.noise(verdict.z)
    if errors and verdict.status != "regular":
        yield Finding(
            "exception",
            (),
            f"Right beside the estimates, the model raised {described(errors[-1])}.",
        )
    if noise > _HARMLESS + _HARMLESS_SHARE * abs(verdict.value) and verdict.status != "unbounded":
        # At the step that balances them, noise and truncation each cost about the noise's root.
        effect = f", so standard errors may be off by {100 * np.sqrt(noise):.1g}%"
        yield Finding(
            "precision",
            (),
            f"The model's values have noise of about {noise:.0e} nats"
            f"{effect * (verdict.status == 'regular')}. Tighten the tolerance of any solver or "
            "integral in it, compute in float64, and draw any random numbers once, outside it.",
        )
