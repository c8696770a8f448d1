"""What each release wrote opens whole."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pmle
from pmle.fitting.storage import archive
from tests.fitting import released_models_2, released_modules
from tests.fitting.released_models import CHECKPOINTS, STEPS_DONE, cases

FOLDER = Path(__file__).parent / "format_1"
RECORDED = json.loads((FOLDER / "released.json").read_text())
CASES = cases()
FOLDER_2, CASES_2 = FOLDER.with_name("format_2"), released_models_2.cases()


@pytest.mark.parametrize("name", CASES)
def test_a_saved_fit_opens_and_saves_again(name, tmp_path):
    case, recorded = CASES[name], RECORDED[name]
    first = pmle.load(FOLDER / f"{name}.pmle", case.model)
    first.save(tmp_path / "again")
    for fit in (first, pmle.load(tmp_path / "again", case.model)):
        assert fit.summary() == recorded["summary"]
        for column in ("value", "stderr"):
            assert_allclose(fit.to_dict()[column], recorded[column], rtol=1e-12)
        if case.predicted:
            assert_allclose(
                fit.predict(case.predicted, case.new), recorded["prediction"], rtol=1e-8
            )


@pytest.mark.parametrize(
    "name", ["log_joint", "simplex", "covariance", "censored", "finite", "truncated"]
)
def test_a_saved_fit_rejoins_its_data_and_is_still_the_answer(name):
    case = CASES[name]
    loaded, fresh = pmle.load(FOLDER / f"{name}.pmle", case.model, case.data), pmle.fit(*case[:2])
    assert_allclose(fresh.log_likelihood, loaded.log_likelihood, rtol=1e-9)
    assert_allclose(fresh.cov, loaded.cov, rtol=1e-5, atol=1e-10)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_resumes(name, tmp_path, monkeypatch):
    case, recorded, read = CASES["log_joint"], RECORDED[name]["trace"], archive.read

    def marked(*arguments):
        """The file, with losses that only a fit which takes them from it can report."""
        kind, content = read(*arguments)
        for run in content["runs"]:
            run["losses"] = run["losses"] + 1e-9
        return kind, content

    monkeypatch.setattr(archive, "read", marked)
    (path := tmp_path / "checkpoint").write_bytes((FOLDER / f"{name}.checkpoint").read_bytes())
    fit = pmle.fit(*case[:2], checkpoint=path, max_steps=5000, **CHECKPOINTS[name])
    done = STEPS_DONE[name] + 1
    assert_allclose(fit.trace[:done] + 1e-9, recorded[:done], rtol=0, atol=1e-12)
    assert_allclose(fit.to_dict()["value"], RECORDED["log_joint"]["value"], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "powers"), [("equinox_floats", [0, 1, 2]), ("equinox_whole", [0, 1]), ("nnx", [1])]
)
def test_a_module_opens_and_keeps_its_parameters(name, powers, tmp_path):
    model, data = released_modules.MODELS[name](), released_modules.DATA
    design = data["x"][:, None] ** powers
    least_squares = design @ np.linalg.lstsq(design, data["y"])[0]
    loaded = pmle.load(FOLDER / f"{name}.pmle", model, data)
    loaded.save(tmp_path / "again")
    fits = [loaded, pmle.load(tmp_path / "again", model)]
    for fit in fits if name == "equinox_whole" else [*fits, pmle.fit(model, data)]:
        assert fit.names == loaded.names
        assert_allclose(fit.predict("y", {"x": data["x"]}), least_squares, rtol=1e-6)


@pytest.mark.parametrize("name", CASES_2)
def test_a_file_of_format_2_opens(name):
    case, recorded = CASES_2[name], json.loads((FOLDER_2 / "released.json").read_text())[name]
    fit = pmle.load(FOLDER_2 / f"{name}.pmle", case.model)
    assert str(fit) == recorded["summary"]
    for what, values in released_models_2.figures(fit, case).items():
        assert_allclose(values, recorded[what], rtol=1e-7, err_msg=what)
