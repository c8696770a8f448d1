"""Saving, loading and pickling."""

import json
import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pmle
from pmle import dist
from tests.pipeline_models import litter_rows, litters, summary, trial, trial_rows

FIXTURES = Path(__file__).parent / "format_1"
NEW = {"arm": ["c", "a"], "x": [0.5, -1.0]}
LITTERS = {"litter": ["L3", "new"]}


@pytest.fixture(scope="module")
def fit():
    return pmle.fit(trial, trial_rows(300), weights="w")


def by_site():
    """Four groups: two regular, one that lacks an arm, and one with a negative count."""
    data = pd.DataFrame(trial_rows(300)).assign(site=np.arange(300) % 4)
    data.loc[3, "y"] = -1
    data = data[(data["site"] != 2) | (data["arm"] != "a")]
    with pytest.warns(pmle.FitWarning):
        return data, pmle.fit_each(trial, data, "site", starts=1)


def test_a_fit_comes_back_whole(fit, tmp_path):
    fit.save(tmp_path / "first")
    pickle.loads(pickle.dumps(pmle.load(tmp_path / "first", trial))).save(tmp_path / "second")
    loaded = pmle.load(tmp_path / "second", trial)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "second"]
    assert loaded.summary() == fit.summary() and loaded.model.levels == fit.model.levels
    assert_array_equal(loaded.cov, fit.cov)
    assert_array_equal(loaded.trace, fit.trace)
    assert_array_equal(loaded.predict("y", NEW), fit.predict("y", NEW))
    assert_array_equal(pmle.wald(loaded, "slope").lower, pmle.wald(fit, "slope").lower)

    with zipfile.ZipFile(tmp_path / "first") as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert not any(x.tobytes() in content for x in fit.data["x"])
    with pytest.raises(ValueError, match="second holds no training rows"):
        pmle.profile(loaded)
    with pytest.raises(ValueError, match=r"not the data of .*first"):
        pmle.load(tmp_path / "first", trial, trial_rows(301))
    rejoined = pmle.load(tmp_path / "first", trial, fit.data)
    assert_allclose(*(pmle.wald(each, "slope", robust=True).stderr for each in (fit, rejoined)))


def test_fits_come_back_whole(tmp_path):
    data, fits = by_site()
    fits.save(tmp_path / "fits")
    rows = NEW | {"site": [0, 1]}
    copies = [pmle.load(tmp_path / "fits", trial, rows) for rows in (None, data)]
    for copy in (*copies, pickle.loads(pickle.dumps(fits))):
        assert list(copy.status) == ["regular", "regular", "unidentified", "failed"]
        pd.testing.assert_frame_equal(pd.DataFrame(copy.to_dict()), pd.DataFrame(fits.to_dict()))
        assert [each.summary() for each in copy.values()] == [
            each.summary() for each in fits.values()
        ]
        assert_array_equal(copy.predict("y", rows), fits.predict("y", rows))


def test_groups_given_as_a_series(tmp_path):
    model = pmle.story({"rate": pmle.positive()})(lambda p, r: r.draw("y", dist.Poisson(**p)))
    data = pd.DataFrame({"y": [1, 3, 4, 6], "day": pd.date_range("2020-12-30", periods=4)})
    data["year"] = data["day"].dt.year
    for by, rows in ((data["day"].dt.year, None), (data["year"], data)):
        pmle.fit_each(model, data, by).save(tmp_path / "fits")
        assert_allclose(pmle.load(tmp_path / "fits", model, rows).params["rate"], [2, 5])


def test_format_1_still_opens():
    """These files were written once, by `save` of the fits below. Never write them again."""
    expected = json.loads((FIXTURES / "expected.json").read_text())
    fit = pmle.load(FIXTURES / "litters.pmle", litters)
    assert_allclose(summary(fit), expected["litters"], rtol=1e-12)
    assert_allclose(fit.predict("y", LITTERS), expected["predictions"], rtol=1e-8)
    fresh = pmle.fit(litters, litter_rows(100))
    assert_allclose(summary(fresh), summary(fit), rtol=1e-6)
    assert_allclose(fresh.posterior("u", LITTERS).sd, fit.posterior("u", LITTERS).sd, rtol=1e-6)
    fits = pmle.load(FIXTURES / "sites.pmle", trial)
    assert list(fits.status) == ["regular", "regular", "unidentified", "failed"]
    assert_allclose(fits.stderr["slope"][:3], expected["sites"], rtol=1e-12)


def test_bad_files_are_named(fit, tmp_path):
    fit.save(path := tmp_path / "saved.pmle")
    whole = path.read_bytes()
    with zipfile.ZipFile(newer := tmp_path / "newer", "w") as archive:
        archive.writestr("pmle.json", json.dumps({"version": 3, "kind": "fit"}))
    flipped = whole[:200] + bytes([whole[200] ^ 1]) + whole[201:]
    for content, cause in [
        (whole[:-9], "is cut short"),
        (flipped, "is cut short or damaged"),
        (b"", "is not a pmle file"),
        (pickle.dumps({}), "is not a pmle file"),
        (newer.read_bytes(), "has format version 3"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"saved.pmle {cause}"):
            pmle.load(path, trial)


def test_another_model_is_refused(fit, tmp_path):
    @pmle.story({"base": pmle.real("arm"), "slope": pmle.real()})
    def changed(p, row):
        row.draw("y", dist.Poisson(log_rate=p["base"][row.code("arm")] - p["slope"] * row["x"]))

    fit.save(path := tmp_path / "saved.pmle")
    others = {"other log-densities": changed, "parameters must be": litters}
    for cause, model in (others | {"fixed entries": trial.fix({"slope": 0})}).items():
        with pytest.raises(ValueError, match=f"saved.pmle holds a fit of trial.*{cause}"):
            pmle.load(path, model)


def test_a_small_change_to_the_model_is_noticed(tmp_path):
    def aged(effect):
        return pmle.story({"b": pmle.real()})(
            lambda p, row: row.draw("y", dist.Normal(p["b"] * effect(row["age"]), 1.0))
        )

    ages = np.arange(20, 90)
    pmle.fit(aged(lambda age: age > 60), {"age": ages, "y": ages / 50}).save(tmp_path / "fit")
    assert pmle.load(tmp_path / "fit", aged(lambda age: age >= 61)).converged
    with pytest.raises(ValueError, match="other log-densities"):
        pmle.load(tmp_path / "fit", aged(lambda age: age > 65))


def test_a_log_joint_of_fixed_length_is_recognised(tmp_path):
    def trend(power):
        @pmle.log_joint({"b": pmle.real()})
        def model(p, data):
            assert len(data["y"]) == 5
            return dist.Normal(p["b"] * np.arange(5) ** power, data["sd"]).log_prob(data["y"])

        return model

    pmle.fit(trend(1), {"y": [0.0, 2, 4, 6, 8], "sd": 2.0}).save(tmp_path / "fit")
    assert_allclose(pmle.load(tmp_path / "fit", trend(1)).params["b"], 2)
    with pytest.raises(ValueError, match="other log-densities"):
        pmle.load(tmp_path / "fit", trend(2))


def test_other_kinds_of_model_are_saved(tmp_path):
    joint = pmle.log_joint({"rate": pmle.positive()})(lambda p, x: dist.Poisson(**p).log_prob(x))
    for model in (joint, pmle.iid(dist.Poisson)):
        pmle.fit(model, [1, 2, 6]).save(tmp_path / "fit")
        loaded = pmle.load(tmp_path / "fit", model, [1, 2, 6])
        assert_allclose(loaded.log_prob([0]), [-3])


def test_a_failed_save_leaves_the_old_file(fit, tmp_path, monkeypatch):
    fit.save(path := tmp_path / "fit")
    before = path.read_bytes()
    monkeypatch.setattr(np, "save", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit.save(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_workers_and_threads():
    local = pmle.story({"rate": pmle.positive()})(lambda p, r: r.draw("y", dist.Poisson(**p)))
    sets = [{"y": [k, k + 2]} for k in range(1, 7)]
    with ThreadPoolExecutor(3) as pool:
        threaded = list(pool.map(lambda rows: pmle.fit(local, rows), sets))
    workers = joblib.Parallel(2)(joblib.delayed(pmle.fit)(local, rows) for rows in sets[:2])
    assert_allclose([fit.params["rate"] for fit in threaded + workers], [2, 3, 4, 5, 6, 7, 2, 3])


def test_a_model_is_told_apart_where_all_its_terms_are_huge(tmp_path):
    def line(unit):
        return pmle.story({"b": pmle.real(), "s": pmle.positive()})(
            lambda p, row: row.draw("y", dist.Normal(p["b"] * row["x"] / unit, p["s"]))
        )

    x = np.linspace(0, 1e6, 30)
    pmle.fit(line(1), {"x": x, "y": 3 * x + 0.1 * np.sin(x)}).save(tmp_path / "fit")
    assert pmle.load(tmp_path / "fit", line(1)).converged
    with pytest.raises(ValueError, match="other log-densities"):
        pmle.load(tmp_path / "fit", line(1.01))


@pytest.mark.parametrize("reads_data", [True, False])
def test_a_log_joint_that_closes_over_its_data_is_recognised(reads_data, tmp_path):
    def model(y):
        return pmle.log_joint({"b": pmle.real()})(
            lambda p, data: -((y - p["b"] * (data["x"] if reads_data else 1.0)) ** 2)
        )

    y = np.linspace(1, 2, 70_000)
    pmle.fit(model(y), {"x": y}).save(tmp_path / "fit")
    assert pmle.load(tmp_path / "fit", model(y.copy())).converged
    with pytest.raises(ValueError, match="other log-densities"):
        pmle.load(tmp_path / "fit", model(2 * y))


def test_the_document_is_strict_json(tmp_path):
    total = pmle.log_joint({"m": pmle.real()})(lambda p, y: -((y - p["m"]) ** 2).sum())
    pmle.fit(total, [1.0, 2.0]).save(tmp_path / "fit")
    with zipfile.ZipFile(tmp_path / "fit") as archive:
        json.loads(archive.read("pmle.json"), parse_constant=pytest.fail)
    assert np.isnan(pmle.load(tmp_path / "fit", total).n_obs)


def test_saving_keeps_a_files_mode_and_follows_a_link(fit, tmp_path):
    path, link = tmp_path / ("雪" * 80), tmp_path / "latest"
    path.touch(0o600)
    link.symlink_to(path)
    fit.save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert pmle.load(path, trial).converged


@pytest.mark.parametrize("field", ["trace", "z", "findings", "log_likelihood"])
def test_an_emptied_field_is_damage(fit, field, tmp_path):
    fit.save(tmp_path / "good")
    with zipfile.ZipFile(tmp_path / "good") as old, zipfile.ZipFile(tmp_path / "bad", "w") as new:
        document = json.loads(old.read("pmle.json"))
        document["content"]["fit"][field] = None
        for name in old.namelist():
            new.writestr(name, json.dumps(document) if name == "pmle.json" else old.read(name))
    with pytest.raises(ValueError, match="bad is damaged"):
        pmle.load(tmp_path / "bad", trial)
