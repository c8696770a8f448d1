"""Maximum likelihood in JAX: estimates, uncertainty and an honest verdict, with no tuning."""

from pmle import dist
from pmle.errors import DataError, FitWarning, ModelError
from pmle.fitting.fit import fit
from pmle.fitting.result import Fit
from pmle.fitting.verdict import Finding
from pmle.models.log_joint import log_joint
from pmle.models.model import Model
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
    "DataError", "Finding", "Fit", "FitWarning", "Model", "ModelError", "correlation", "covariance",
    "dist", "fit", "interval", "log_joint", "ordered", "positive", "real", "simplex",
    "trust_region", "unit_interval",
]  # fmt: skip
