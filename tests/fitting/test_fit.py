"""The driver's behaviour and the record that it leaves."""

import dataclasses
import io
import os
import pickle
import signal
import subprocess
import sys
import threading

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pmle
from pmle import dist
from tests.helpers import compilations, named, quiet_fit

X = np.array([1.0, 2, 4, 5])


@pmle.log_joint({"mean": pmle.real(), "noise": {"sd": pmle.positive()}})
def normal(p, x):
    return dist.Normal(p["mean"], p["noise"]["sd"]).log_prob(x)


def test_record():
    fit = pmle.fit(normal, X)
    assert fit.names == ["mean", "noise.sd"]
    assert_allclose(fit.cov, np.diag([2.5 / 4, 2.5 / 8]), atol=1e-9)
    assert_allclose([fit.aic, fit.bic], np.array([4, 2 * np.log(4)]) + 2 * 7.508336, atol=1e-5)
    assert_allclose([fit.trace[-1], fit.log_prob(X).sum()], fit.log_likelihood)
    assert (np.diff(fit.trace) > -1e-12).all() and fit.steps == len(fit.trace) - 1
    assert list(pd.DataFrame(fit.to_dict())["name"]) == fit.names
    assert isinstance(fit.params["mean"], np.float64) and not jax.config.jax_enable_x64
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.log_likelihood = 0.0
    copy = pickle.loads(pickle.dumps(fit))
    assert (copy.params, copy.stderr, str(copy)) == (fit.params, fit.stderr, str(fit))


def test_summary_keeps_users_text_as_text():
    model = pmle.log_joint({"mu": pmle.real("g")})(
        lambda p, d: dist.Normal(p["mu"][d.code("g")], 1).log_prob(d["y"])
    )
    fit = pmle.fit(model.fix({"mu[b]": 4}), {"g": ["<i>", "<i>", "b", "b"], "y": X})
    assert "mu[<i>]" in str(fit) and "fixed" in str(fit) and "Status: regular" in str(fit)
    assert "<i>" not in fit._repr_html_() and "mu[&lt;i&gt;]" in fit._repr_html_()


def test_a_second_fit_compiles_nothing():
    @pmle.log_joint({"rate": pmle.positive()})
    def waits(p, x):
        return dist.Exponential(p["rate"]).log_prob(x)

    rng, adam = np.random.default_rng(0), optax.adam(0.1)
    fit = pmle.fit(waits, rng.random(50))
    pmle.fit(waits, rng.random(50), optimizer=adam)
    with compilations() as compiled:
        for _ in range(200):
            assert pmle.fit(fit.model, rng.random(50)).stderr["rate"] > 0
        pmle.fit(waits, rng.random(50), optimizer=adam)
    assert not compiled


def test_going_on_from_an_earlier_fit():
    early = quiet_fit(normal, 1e3 * X, max_steps=3)
    assert (early.status, early.steps) == ("unfinished", 3)
    fit = pmle.fit(normal, 1e3 * X, init=early)
    assert_allclose([fit.trace[0], fit.params["mean"]], [early.trace[-1], 3000])
    assert pmle.fit(normal, 1e3 * X, init=fit).steps <= 1


def test_an_idle_optimiser_is_not_believed():
    assert quiet_fit(normal, X, optimizer=optax.set_to_zero()).status == "unfinished"


def test_joint_prior_and_no_free_parameters():
    tied = pmle.log_joint({"mu": pmle.real(2)}, log_prior=lambda p: -0.5 * jnp.diff(p["mu"]) ** 2)(
        lambda p, x: dist.Normal(p["mu"], 1).log_prob(x)
    )
    fit = pmle.fit(tied, [0.0, 3.0])
    assert_allclose([*fit.params["mu"], fit.log_prior], [1, 2, -0.5])
    assert_allclose(fit.cov, np.linalg.inv([[2, -1], [-1, 2]]))
    none = pmle.fit(normal.fix({"mean": 3, "noise.sd": 2.5**0.5}), X)
    assert (none.status, none.n_params, none.stderr["mean"]) == ("regular", 0, 0)
    assert_allclose(none.log_likelihood, -7.508336, atol=1e-6)


def test_trust_region_is_an_optax_transformation():
    optimizer = pmle.trust_region()

    def loss(p, a):
        return (a - p["x"]) ** 2 + 100 * (p["y"] - p["x"] ** 2) ** 2

    @jax.jit
    @jax.vmap
    @chex.assert_max_traces(1)
    def step(p, state, a):
        value, grad = jax.value_and_grad(loss)(p, a)
        updates, state = optimizer.update(
            grad, state, p, value=value, grad=grad, value_fn=loss, a=a
        )
        return optax.apply_updates(p, updates), state, value

    with jax.enable_x64():
        p, a = {"x": np.full(2, -1.2), "y": np.ones(2)}, np.array([1.0, 2.0])
        state, values = jax.vmap(optimizer.init)(p), []
        for _ in range(60):
            p, state, value = step(p, state, a)
            values.append(np.asarray(value))
    assert (np.diff(values, axis=0) <= 1e-15).all()
    assert_allclose([p["x"], p["y"]], [a, a**2], rtol=1e-9)


def test_progress_only_when_asked_or_at_a_terminal(capsys):
    pmle.fit(normal, X)
    assert capsys.readouterr() == ("", "")
    pmle.fit(normal, X, progress=True)
    assert "steps" in capsys.readouterr().err


@pytest.mark.parametrize("progress", [None, True])
def test_the_bar_shows_a_long_compile_before_any_step(monkeypatch, progress):
    shown = threading.Event()

    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            if "0 steps" in text and "compiling" in text:
                shown.set()
            return super().write(text)

    @pmle.log_joint({"mean": pmle.real()})
    def slow_to_trace(p, x):
        assert shown.wait(60)
        return -((x - p["mean"]) ** 2)

    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr("pmle.optimize.progress._DELAY_SECONDS", 0.01)
    monkeypatch.setattr("pmle.optimize.progress._REDRAW_SECONDS", 0.01)
    assert pmle.fit(slow_to_trace, X, progress=progress).converged
    assert "pmle progress" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.skipif(os.name != "posix", reason="sends a POSIX signal")
def test_ctrl_c_stops_a_fit():
    script = """if 1:
        import signal, jax, numpy as np, optax, pmle
        signal.signal(signal.SIGINT, signal.default_int_handler)
        assert not jax.live_arrays() and not jax.config.jax_enable_x64
        model = pmle.log_joint({"m": pmle.real()})(lambda p, x: -(x - p["m"]) ** 2)
        pmle.fit(model, np.ones(10**5), optimizer=optax.sgd(1e-14), max_steps=10**9, progress=True)
    """
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as process:
        try:
            while b"objective" not in (seen := process.stderr.read1()):
                assert seen
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=120)[1]
        finally:
            process.kill()


def test_large_regression_is_matrix_free_and_right():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(900, 520)) * 10 ** rng.uniform(-2, 2, 520)
    y = rng.normal(size=900)
    model = pmle.log_joint({"w": np.zeros(520)})(
        lambda p, d: dist.Normal(d["X"] @ p["w"], 1).log_prob(d["y"])
    )
    fit = pmle.fit(model, {"X": design, "y": y})
    errors = np.sqrt(np.diag(np.linalg.inv(design.T @ design)))
    assert fit.status == "regular" and "on demand" in str(fit)
    assert np.abs((fit.params["w"] - np.linalg.lstsq(design, y)[0]) / errors).max() < 1e-5
    assert_allclose(fit.stderr["w"], errors, rtol=1e-8)

    design[:, 1] = 3 * design[:, 0]
    fit = quiet_fit(model, {"X": design, "y": y})
    assert (fit.status, named(fit, "unidentified")) == ("unidentified", {"w[0]", "w[1]"})
    assert quiet_fit(model, {"X": design, "y": y}, max_steps=0).status == "unfinished"


def test_large_die_with_unseen_faces():
    counts = np.random.default_rng(0).poisson(3, 800)
    die = pmle.log_joint({"p": pmle.simplex(800)})(
        lambda p, x: dist.Categorical(p["p"]).log_prob(x)
    )
    fit = pmle.fit(die, np.repeat(range(800), counts))
    assert fit.status == "boundary"
    assert named(fit, "boundary") == {f"p[{k}]" for k in np.flatnonzero(counts == 0)}
    assert_allclose(fit.params["p"], counts / counts.sum(), rtol=1e-6)


def test_large_separation():
    group, y = np.repeat(range(600), 2), np.tile([0, 1], 600)
    y[0] = 1
    model = pmle.log_joint({"b": pmle.real(600)})(
        lambda p, d: dist.Bernoulli(logit=p["b"][d["g"]]).log_prob(d["y"])
    )
    fit = quiet_fit(model, {"g": group, "y": y})
    assert (fit.status, named(fit, "diverged")) == ("diverged", {"b[0]"})
