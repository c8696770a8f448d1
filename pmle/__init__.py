"""Maximum likelihood in JAX: estimates, uncertainty and an honest verdict, with no tuning."""

import importlib

from pmle import dist
from pmle.errors import DataError, FitWarning, ModelError
from pmle.fitting.estimates import Estimates
from pmle.fitting.export.maximum import maximize
from pmle.fitting.fit import fit
from pmle.fitting.groups.each import fit_each
from pmle.fitting.groups.fits import Fits
from pmle.fitting.record import Fit
from pmle.fitting.storage.loading import load
from pmle.inference.comparing.comparison import compare, lr_test
from pmle.inference.comparing.evidence import log_evidence
from pmle.inference.comparing.validation import cross_validate
from pmle.inference.conjugacy import conjugate
from pmle.inference.goodness import goodness_of_fit
from pmle.inference.hypotheses import anova, wald_test
from pmle.inference.predictions.prediction import prediction
from pmle.inference.profiles.profile import profile
from pmle.inference.resampling.bootstrap import bootstrap
from pmle.inference.wald import wald
from pmle.models.formula.linear import linear
from pmle.models.log_joint.decorator import log_joint
from pmle.models.model import Model
from pmle.models.story.iid import iid
from pmle.models.story.queries.posterior import Posterior
from pmle.models.story.regression import regression
from pmle.models.story.story import Story, story
from pmle.models.table import Table
from pmle.optimize.trust_region import trust_region
from pmle.params.declarations import (
    correlation,
    covariance,
    interval,
    latent,
    ordered,
    positive,
    real,
    simplex,
    unit_interval,
)
from pmle.verdict.findings import Finding

__version__ = "0.2.0"

__all__ = [
    "DataError",
    "Estimates",
    "Finding",
    "Fit",
    "FitWarning",
    "Fits",
    "Model",
    "ModelError",
    "Posterior",
    "Story",
    "Table",
    "anova",
    "bootstrap",
    "compare",
    "conjugate",
    "correlation",
    "covariance",
    "cross_validate",
    "dist",
    "fit",
    "fit_each",
    "goodness_of_fit",
    "iid",
    "interval",
    "latent",
    "linear",
    "load",
    "log_evidence",
    "log_joint",
    "lr_test",
    "maximize",
    "ordered",
    "positive",
    "prediction",
    "profile",
    "real",
    "regression",
    "simplex",
    "story",
    "trust_region",
    "unit_interval",
    "wald",
    "wald_test",
]  # fmt: skip


def __getattr__(name: str) -> object:
    if name in ("plot", "sklearn"):  # each needs an extra, so it is imported on first use
        return importlib.import_module(f"pmle.{name}")
    raise AttributeError(f"module 'pmle' has no attribute {name!r}")
