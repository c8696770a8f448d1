"""Shared by several test modules."""

import json
import os
import warnings
from pathlib import Path

import pandas as pd
import pytest

import pmle


def quiet_fit(*arguments, **options):
    """A fit that is expected not to converge."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pmle.FitWarning)
        return pmle.fit(*arguments, **options)


def named(fit, kind):
    return {name for found in fit.findings if found.kind == kind for name in found.parameters}


def reference(name):
    """A reference case's answers and data."""
    if "PMLE_REFERENCE" not in os.environ:
        pytest.skip("PMLE_REFERENCE does not name the folder of reference fits")
    folder = Path(os.environ["PMLE_REFERENCE"]) / name
    return json.loads((folder / "case.json").read_text()), pd.read_csv(folder / "data.csv")
