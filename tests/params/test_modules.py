"""Equinox and Flax modules as parameters."""

import pickle

import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

import pmle
from pmle import dist

rng = np.random.default_rng(0)
X = rng.normal(size=(40, 2))
DATA = {"X": X, "y": 1 + np.tanh(X) @ [2.0, -1.0] + 0.5 * rng.normal(size=40)}
OLS = sm.OLS(DATA["y"], sm.add_constant(np.tanh(X))).fit()
ERRORS = OLS.bse * np.sqrt(37 / 40)


class Squashed(eqx.Module):
    """A line in tanh(x), with leaves of every kind that is no parameter."""

    line: eqx.nn.Linear
    squash: object = jnp.tanh
    gain: float = 1.0
    mode: str = "plain"
    order: jax.Array = eqx.field(default_factory=lambda: jnp.arange(2))

    def __call__(self, x):
        assert self.mode == "plain" and type(self.gain) is float
        return self.line(self.gain * self.squash(x[self.order]))[0]


def squashed_nnx():
    # NNX reads JAX's private names, and so cannot be imported with every new release of JAX.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class SquashedNnx(nnx.Module):
        def __init__(self, rngs):
            self.norm = nnx.BatchNorm(
                2, epsilon=0.0, use_bias=False, use_scale=False, dtype=float, rngs=rngs
            )
            self.dropout = nnx.Dropout(0.5, rngs=rngs)
            self.parts = nnx.Dict({"line": nnx.Linear(2, 1, rngs=rngs)})
            self.eval()

        def __call__(self, x):
            return self.parts.line(self.dropout(self.norm(jnp.tanh(x))))[..., 0]

    return SquashedNnx(nnx.Rngs(0))


def regression_on(net, mean):
    @pmle.story({"net": net, "sd": pmle.positive()}, log_prior=lambda p: 0 * mean(p["net"], X[0]))
    def regression(p, row):
        row.draw("y", dist.Normal(mean(p["net"], row["X"]), p["sd"]))

    return regression


LINEN = flax.linen.Dense(1)
CASES = {
    "equinox": (
        lambda: Squashed(eqx.nn.Linear(2, 1, key=jax.random.key(0))),
        lambda net, x: net(x),
        ["net.line.bias[0]", "net.line.weight[0,0]", "net.line.weight[0,1]"],
    ),
    "nnx": (
        squashed_nnx,
        lambda net, x: net(x),
        [
            f"net.parts.line.{n}"
            for n in ("bias.value[0]", "kernel.value[0,0]", "kernel.value[1,0]")
        ],
    ),
    "linen": (
        lambda: LINEN.init(jax.random.key(0), X[0]),
        lambda net, x: LINEN.apply(net, jnp.tanh(x))[0],
        ["net.params.bias[0]", "net.params.kernel[0,0]", "net.params.kernel[1,0]"],
    ),
}


@pytest.mark.parametrize("library", CASES)
def test_a_module_gives_least_squares(library, tmp_path):
    make, mean, names = CASES[library]
    fit = pmle.fit(regression_on(make(), mean), DATA)
    assert sorted(fit.names) == [*names, "sd"]
    rows = [fit.names.index(name) for name in names]
    np.testing.assert_allclose(np.take(fit.to_dict()["value"], rows), OLS.params, rtol=1e-6)
    np.testing.assert_allclose(np.take(fit.to_dict()["stderr"], rows), ERRORS, rtol=1e-6)

    # The fitted module can be called, given back, and used in a derived quantity.
    for net in (fit.params["net"], pmle.wald(fit).value["net"]):
        np.testing.assert_allclose(mean(net, X[0]), OLS.fittedvalues[0], rtol=1e-5)
    assert fit.model.log_prob(fit.params, DATA).sum() == pytest.approx(OLS.llf)
    at_zero = pmle.wald(fit, lambda p: mean(p["net"], jnp.zeros(2)))
    assert at_zero.stderr == pytest.approx(ERRORS[0], rel=1e-6)

    fit.save(tmp_path / "net.pmle")
    loaded = pmle.load(tmp_path / "net.pmle", regression_on(make(), mean))
    assert str(loaded) == str(fit)
    assert pickle.loads(pickle.dumps(fit)).to_dict() == fit.to_dict()


def test_a_network_in_a_log_joint():
    net = eqx.nn.MLP(2, "scalar", 2, 1, activation=jnp.tanh, key=jax.random.key(0))

    def weight_decay(p):
        return -sum((layer.weight**2).sum() + (layer.bias**2).sum() for layer in p["net"].layers)

    @pmle.log_joint({"net": net}, log_prior=weight_decay)
    def network(p, data):
        return dist.Normal(jax.vmap(p["net"])(data["X"]), 0.5).log_prob(data["y"])

    fit = pmle.fit(network, DATA)
    assert fit.names[0] == "net.layers.0.weight[0,0]" and fit.n_params == 9
    assert fit.params["net"].activation is jnp.tanh
    residuals = DATA["y"] - np.asarray(jax.vmap(fit.params["net"])(X))
    assert stats.norm.logpdf(residuals, 0, 0.5).sum() == pytest.approx(fit.log_likelihood, abs=1e-4)
    assert fit.status == "regular" and residuals.std() < 0.6


def test_what_cannot_be_fitted_is_named():
    with pytest.raises(pmle.ModelError, match=r"declare the dict from its init"):
        pmle.log_joint({"net": LINEN})(lambda p, data: 0.0)
    with pytest.raises(pmle.ModelError, match=r"'f' is neither a declaration nor an array$"):
        pmle.log_joint({"f": jnp.tanh})(lambda p, data: 0.0)


def test_an_nnx_variable_that_two_layers_share_is_refused():
    tied = squashed_nnx()
    tied.twin = tied.parts.line
    with pytest.raises(pmle.ModelError, match=r"net.twin.bias are one shared variable"):
        pmle.log_joint({"net": tied})(lambda p, data: 0.0)


def test_a_record_of_numbers_keeps_its_sizes_and_indices():
    class Record(eqx.Module):
        base: float
        slopes: np.ndarray
        count: int
        order: np.ndarray

    def mean(net, x):
        return net.base + jnp.tanh(x)[net.order][: net.count] @ net.slopes

    fit = pmle.fit(regression_on(Record(0, np.zeros(2), 2, np.arange(2)), mean), DATA)
    np.testing.assert_allclose(fit.to_dict()["value"][:-1], OLS.params, rtol=1e-6)
