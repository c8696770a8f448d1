"""Real processes: a killed fit, several devices, and two hosts on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pmle
from pmle import dist
from pmle.fitting.storage import archive
from tests.helpers import quiet_fit
from tests.pipeline_models import litter_rows, litters, summary, trial, trial_rows

PRELUDE = """
import json, os, sys, time
import jax, numpy as np, optax, pmle
from tests.pipeline_models import *
"""


@pytest.fixture
def start():
    started = []

    def run(code, *arguments, devices=1):
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
        process = subprocess.Popen(
            [sys.executable, "-c", PRELUDE + code, *map(str, arguments)],
            cwd=Path(__file__).parents[2],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        started.append(process)
        return process

    yield run
    for process in started:
        process.kill()
        process.communicate()


def printed(process):
    out, errors = process.communicate(timeout=300)
    lines = [json.loads(line[5:]) for line in out.splitlines() if line.startswith("said ")]
    assert lines, errors
    return lines


SLOW_FIT = """
from pmle.optimize.progress import Progress
Progress.update = lambda *_: time.sleep(0.3)
pmle.fit(trial, trial_rows(300), checkpoint=sys.argv[1], optimizer=optax.adam(0.003))
"""


def test_a_killed_fit_resumes(start, tmp_path, monkeypatch):
    process = start(SLOW_FIT, path := tmp_path / "checkpoint")
    done = 0
    while done < 100:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.1)
        runs = archive.read(path, "checkpoint")[1]["runs"] if path.exists() else []
        done = sum(len(run["losses"]) for run in runs)
    process.kill()
    process.wait()

    steps, data, adam = [], trial_rows(300), optax.adam(0.003)
    monkeypatch.setattr("pmle.optimize.progress.Progress.update", lambda _, n, *__: steps.append(n))
    whole = pmle.fit(trial, data, optimizer=adam)
    needed, steps[:] = sum(steps), []
    resumed = pmle.fit(trial, data, optimizer=adam, checkpoint=path)
    assert 0 < sum(steps) <= needed - done
    assert_array_equal(resumed.trace, whole.trace)
    assert summary(resumed) == summary(whole)

    for model, rows in ((trial, trial_rows(301)), (trial.fix({"slope": 0}), data)):
        with pytest.raises(ValueError, match="checkpoint is from another model, other data"):
            pmle.fit(model, rows, optimizer=adam, checkpoint=path)


def test_a_checkpoint_knows_its_prior_and_its_rate(tmp_path):
    def run(ridge, rate):
        model = pmle.story({"mean": pmle.real()}, log_prior=lambda p: -ridge * p["mean"] ** 2)(
            lambda p, row: row.draw("y", dist.Normal(p["mean"], 1.0))
        )
        options = {"optimizer": optax.sgd(rate), "checkpoint": tmp_path / "checkpoint"}
        return pmle.fit(model, [1e4, 2e4], **options)

    assert_allclose(run(0.01, 0.1).params["mean"], 3e4 / 2.02)
    for other in ((0.02, 0.1), (0.01, 0.2)):
        with pytest.raises(ValueError, match="objective or optimiser differs"):
            run(*other)


def test_a_checkpoint_with_nothing_to_fit(tmp_path):
    model = pmle.iid(dist.Poisson).fix({"rate": 2.0})
    fit = pmle.fit(model, [0], optimizer=optax.adam(0.1), checkpoint=tmp_path / "checkpoint")
    assert_allclose(fit.log_likelihood, -2)


def test_a_checkpoint_goes_on_after_the_steps_ran_out(tmp_path):
    data, path = trial_rows(300), tmp_path / "checkpoint"
    assert quiet_fit(trial, data, max_steps=1, checkpoint=path).status == "unfinished"
    assert summary(pmle.fit(trial, data, checkpoint=path)) == summary(pmle.fit(trial, data))
    options = {"by": [0, 1] * 150, "starts": 2, "checkpoint": tmp_path / "groups"}
    first, again = (pmle.fit_each(trial, data, **options).to_dict() for _ in range(2))
    assert first == again and archive.read(tmp_path / "groups", "checkpoint")[1]["runs"]
    path.write_text("notes")
    with pytest.raises(ValueError, match="checkpoint is not a pmle file"):
        pmle.fit(trial, data, checkpoint=path)
    assert path.read_text() == "notes"


ON_DEVICES = """
data = trial_rows(5000)
fit = pmle.fit(trial, data, devices=jax.devices())
print("said", json.dumps(summary(fit)))
print("said", json.dumps(summary(pmle.fit(litters, litter_rows(2400), devices=2))))
fits = pmle.fit_each(trial, data, np.arange(5000) % 10, devices=3)
print("said", json.dumps(fits.stderr["slope"].tolist()))
"""


def test_several_devices(start):
    rows, groups, each = printed(start(ON_DEVICES, devices=3))
    data = trial_rows(5000)
    assert_allclose(rows, summary(pmle.fit(trial, data)), rtol=1e-7)
    assert_allclose(groups, summary(pmle.fit(litters, litter_rows(2400))), rtol=1e-7)
    assert_allclose(each, pmle.fit_each(trial, data, [*range(10)] * 500).stderr["slope"])
    with pytest.raises(pmle.ModelError, match="devices must be distinct JAX devices"):
        pmle.fit(trial, data, devices="gpu")


ON_HOSTS = """
rank, address = int(sys.argv[1]), "127.0.0.1:" + sys.argv[2]
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, heartbeat_timeout_seconds=60
)
say = lambda value: print("said", json.dumps(value), flush=True)
data = {name: np.split(column, [600])[rank] for name, column in trial_rows(5000).items()}
fit = pmle.fit(trial, data, devices=jax.devices())
say([fit.names, summary(fit), pmle.wald(fit, "slope", robust=True).stderr])
null = pmle.fit(trial.fix({"slope": 0}), data, devices=jax.devices())
fits = pmle.fit_each(trial, data, np.full(len(data["y"]), rank), devices=jax.devices(), starts=1)
rows = litter_rows(100)
rows = {name: column[(rows["litter"] > "L2") == rank] for name, column in rows.items()}
for _ in range(2):
    mixed = pmle.fit(litters, rows, devices=jax.devices(), checkpoint=sys.argv[3] + "/journal")
if not rank:
    mixed.save(sys.argv[3] + "/fit")
say([pmle.lr_test(null, fit).statistic, summary(mixed), fits[rank].names])
try:
    pmle.fit(trial, data | {"x": data["x"] + [0, np.nan][rank]}, devices=jax.devices())
except pmle.DataError as error:
    say(str(error))
if rank:
    from pmle.optimize.progress import Progress
    Progress.update = lambda *_: os._exit(1)
try:
    pmle.fit(trial, data, devices=jax.devices())
except ConnectionError as error:
    say(str(error))
    os._exit(0)
"""


def test_two_hosts(start, tmp_path):
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("JAX's CPU collectives listen on the host's own address, which is not loopback")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    first, second = map(
        printed, [start(ON_HOSTS, rank, port, tmp_path, devices=2) for rank in (0, 1)]
    )
    assert first[:3] == second
    (names, numbers, robust), (statistic, mixed, group_names), fault, death = first
    plain = pmle.fit(trial, trial_rows(5000))
    assert names == plain.names
    assert_allclose(numbers, summary(plain), rtol=1e-7)
    assert_allclose(robust, pmle.wald(plain, "slope", robust=True).stderr, rtol=1e-7)
    null = pmle.fit(trial.fix({"slope": 0}), trial_rows(5000))
    assert_allclose(statistic, 2 * (plain.log_likelihood - null.log_likelihood))
    assert group_names == names
    whole, both = pmle.fit(litters, litter_rows(100)), {"litter": ["L1", "L7"]}
    assert_allclose(mixed, summary(whole), rtol=1e-6)
    loaded = pmle.load(tmp_path / "fit", litters)
    assert_allclose(loaded.predict("y", both), whole.predict("y", both), rtol=1e-6)
    assert "in process 1, column 'x', row 0 is missing" in fault
    assert "another process of this fit has stopped" in death
