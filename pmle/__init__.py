"""Maximum likelihood in JAX: estimates, uncertainty and an honest verdict, with no tuning."""

from pmle import dist
from pmle.errors import DataError, FitWarning, ModelError
from pmle.fitting.fit import fit
from pmle.fitting.result import Fit
from pmle.fitting.verdict import Finding
from pmle.inference.conjugacy import conjugate
from pmle.models.log_joint import log_joint
from pmle.models.model import Model
from pmle.models.story.iid import iid
from pmle.models.story.posterior import Posterior
from pmle.models.story.story import Story, story
from pmle.models.table import Table
from pmle.numerics.trust_region import trust_region
from pmle.params.declarations import (
    correlation,
    covariance,
    interval,
    ordered,
    positive,
    real,
    simplex,
    unit_interval,
)

__version__ = "0.1.0"

__all__ = [
    "DataError",
    "Finding",
    "Fit",
    "FitWarning",
    "Model",
    "ModelError",
    "Posterior",
    "Story",
    "Table",
    "conjugate",
    "correlation",
    "covariance",
    "dist",
    "fit",
    "iid",
    "interval",
    "log_joint",
    "ordered",
    "positive",
    "real",
    "simplex",
    "story",
    "trust_region",
    "unit_interval",
]  # fmt: skip
