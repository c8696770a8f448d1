"""A model is its function as it is at the call, and a fit keeps the function that it was given."""

import contextlib
import pickle
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
import pytest
from numpy.testing import assert_allclose

import pmle
from pmle import dist
from tests.helpers import compilations

X = np.linspace(1, 5, 30)
DATA = {"x": X, "y": 2 * X + np.sin(7 * X)}
SLOPE = X @ DATA["y"] / (X @ X)
PARAMS = {"b": pmle.real()}


def ways_to_read(box):
    """Models of y = b x `box.unit`, which reach that number in different ways."""

    class Scaled(dist.Distribution):
        ranges = {"loc": dist.Support()}

        def log_prob(self, x):
            return dist.Normal(self.loc * box.unit, 1.0).log_prob(x)

    @jax.jit
    def compiled(x):
        return x * box.unit

    @jax.custom_jvp
    def with_rule(x):
        return x * box.unit

    with_rule.defjvps(lambda tangent, _, x: tangent * box.unit)

    def step(carry, x):
        return carry, x * box.unit

    def told(family):
        return pmle.story(PARAMS)(lambda p, row: row.draw("y", family(p["b"] * row["x"])))

    def joint(scaled):
        return pmle.log_joint(PARAMS)(
            lambda p, d: dist.Normal(scaled(p["b"] * d["x"]), 1.0).log_prob(d["y"])
        )

    return {
        "closure": told(lambda m: dist.Normal(m * box.unit, 1.0)),
        "array": told(lambda m: dist.Normal((m * box.array)[0], 1.0)),
        "compiled helper": told(lambda m: dist.Normal(compiled(m), 1.0)),
        "custom rule": told(lambda m: dist.Normal(with_rule(m), 1.0)),
        "own family": told(Scaled),
        "numpyro": told(lambda m: nd.Normal(m * box.unit, 1.0)),
        "log_joint": joint(lambda m: m * box.unit),
        "loop body": joint(lambda m: jax.lax.scan(step, 0.0, m)[1]),
    }


@pytest.mark.parametrize("way", ways_to_read(None))
def test_a_changed_constant_reaches_the_next_fit_and_not_the_last(way):
    box = types.SimpleNamespace(unit=1.0, array=np.ones(1))
    model = ways_to_read(box)[way]
    first = pmle.fit(model, DATA)
    box.unit = box.array[0] = 4.0
    assert_allclose(pmle.fit(model, DATA).params["b"], SLOPE / 4)
    assert_allclose(first.params["b"], SLOPE)
    residuals = DATA["y"] - SLOPE * X
    assert_allclose(first.log_prob(DATA), dist.Normal(0.0, 1.0).log_prob(residuals), rtol=1e-5)
    sandwich = np.linalg.norm(X * residuals) / (X @ X)
    assert_allclose(pmle.wald(first, "b", robust=True).stderr, sandwich)


def test_a_fit_that_must_trace_again_notices_a_change(tmp_path):
    box = types.SimpleNamespace(unit=1.0)
    models = ways_to_read(box)
    story, joint = (pmle.fit(models[way], DATA) for way in ("closure", "log_joint"))
    copy = pickle.loads(pickle.dumps(story))
    story.save(tmp_path / "fit")
    short = {"x": X[:2], "y": X[:2]}
    assert len(joint.log_prob(short)) == 2
    box.unit = 1000.0
    for each in (story, copy):
        assert_allclose(each.predict("y", {"x": [1]}), [SLOPE])
    assert_allclose(pmle.profile(story, "b").upper, SLOPE + 1.959964 / np.sqrt(X @ X))
    with pytest.raises(pmle.ModelError, match="has changed since it was fitted"):
        joint.log_prob({"x": X[:3], "y": X[:3]})
    with pytest.raises(pmle.ModelError, match="has changed since it was fitted"):
        pickle.loads(pickle.dumps(story)).predict("y", {"x": [1.0]})
    with pytest.raises(ValueError, match="other log-densities"):
        pmle.load(tmp_path / "fit", models["closure"])


def test_an_equal_graph_compiles_once_whatever_its_constants():
    def cell(unit, penalty, scale):
        @pmle.story(PARAMS | {"s": pmle.positive()}, log_prior=lambda p: -penalty * p["b"] ** 2)
        def line(p, row):
            row.draw("y", dist.Normal(p["b"] * row["x"] * unit, p["s"]))

        return pmle.fit(line.fix({"s": scale}), DATA)

    with compilations() as first:
        cell(1.0, 10.0, 1.5)
    with compilations() as second:
        fit = cell(3.0, 50.0, 2.0)
    assert first and not second
    assert_allclose(fit.params["b"], 3 * X @ DATA["y"] / (9 * X @ X + 2 * 50 * 2.0**2))


def test_a_rewritten_derivative_rule_is_used():
    def model(factor):
        double = jax.custom_jvp(lambda x: 2 * x)
        double.defjvps(lambda tangent, _, x: factor * tangent)
        return pmle.log_joint(PARAMS)(lambda p, y: -0.5 * (y - double(p["b"])) ** 2)

    with contextlib.suppress(pmle.FitWarning):
        pmle.fit(model(2.1), [1.0, 3.0], starts=1)
    assert_allclose(pmle.fit(model(2.0), [1.0, 3.0]).stderr["b"], 8**-0.5)


def test_the_priors_of_all_groups_are_those_that_were_fitted():
    box = types.SimpleNamespace(penalty=1.0)
    model = pmle.story(PARAMS, log_prior=lambda p: -box.penalty * p["b"] ** 2)(
        lambda p, row: row.draw("y", dist.Normal(p["b"], 1.0))
    )
    fits = pmle.fit_each(model, {"y": [3.0, 6.0], "g": [0, 1]}, "g")
    box.penalty = 100.0
    assert_allclose([fit.log_prior for fit in fits.values()], [-1, -4])


DAYS = np.linspace(0, 0.1, 50)


def drift(times):
    return pmle.log_joint({"a": pmle.real(), "b": pmle.real()})(
        lambda p, d: dist.Normal(p["a"] + p["b"] * times(d), 1e-4).log_prob(d["y"])
    )


@pytest.mark.parametrize(
    ("origin", "make", "kinds"),
    [(59000.123, jnp.asarray, ["precision"]), (59000.123, np.asarray, []), (0.0, jnp.asarray, [])],
)
def test_float32_is_remarked_on_where_it_matters(origin, make, kinds):
    times, y = make(origin + DAYS), 2 * DAYS + 1e-4 * np.sin(1e3 * DAYS)
    constant = pmle.fit(drift(lambda _: times - origin), {"y": y})
    column = pmle.fit(drift(lambda d: d["t"] - origin), {"y": y, "t": times})
    assert [[found.kind for found in fit.findings] for fit in (constant, column)] == [kinds, kinds]


SHARED_ARRAY = """
import jax, jax.numpy as jnp, numpy as np, pmle

T, U = 1e8 + np.array([1.0, 2.0, 6.0]), np.array([1.0, 2.0, 3.0])
users_own = jax.jit(lambda a: a * T)
users_own(1.0)
offset = pmle.log_joint({"mu": pmle.real()})(lambda p, d: -0.5 * (d * T - 1e8 - p["mu"]) ** 2)
assert abs(pmle.fit(offset, np.ones(3)).params["mu"] - 3) < 1e-6

helper = jax.jit(lambda b: b * U)

def looped(b):
    return jax.lax.scan(lambda b, _: (b, b * U), b, length=1)[1][0]

for mean in (lambda b: b * U, helper, looped):
    model = pmle.log_joint({"b": pmle.real()})(lambda p, y: -0.5 * (y - mean(p["b"])) ** 2)
    fit = pmle.fit(model, 2 * U)
    assert abs(fit.params["b"] - 2) < 1e-9
    assert (jnp.ones(3) * U).dtype == np.float32 and helper(2.0).tolist() == [2, 4, 6]
assert (jnp.array(True) + jnp.array(True)).dtype == jax.jit(lambda a: a + a)(True).dtype == bool
"""


def test_arrays_shared_with_the_users_own_jax_code_keep_their_types():
    """In a process of its own, since mending a type clears JAX's caches."""
    subprocess.run([sys.executable, "-c", SHARED_ARRAY], check=True)
