"""One harness over every scalar family, against mpmath and SciPy."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from pmle import dist
from tests.dist.families import SCALARS

every_family = pytest.mark.parametrize("case", SCALARS, ids=lambda case: case.name)


def truths(case):
    return {
        "log_prob": lambda *row: mp.log(case.density(*row)),
        "log_cdf": lambda *row: mp.log(case.cdf(*row)),
        "log_sf": lambda *row: mp.log(max(1 - case.cdf(*row), 0)),
    }


def exact_derivatives(function, x, arguments):
    """Value, gradient and Hessian by central differences, whose error is far below a double's."""
    x, at = mp.mpf(x), np.array([mp.mpf(a) for a in arguments])
    steps = np.diag([mp.mpf(1e-13) * (abs(a) or 1) for a in at])
    value = function(x, *at)
    if not mp.isfinite(value) or abs(value) < 1e-140:
        return float(value), None, None
    up, down = ([function(x, *(at + sign * step)) for step in steps] for sign in (1, -1))
    gradient, hessian = np.zeros(len(at)), np.zeros((len(at), len(at)))
    for i, h in enumerate(steps):
        gradient[i] = (up[i] - down[i]) / (2 * h[i])
        hessian[i, i] = (up[i] - 2 * value + down[i]) / h[i] ** 2
        for j, k in enumerate(steps[:i]):
            both = function(x, *(at + h + k)) + function(x, *(at - h - k))
            mixed = both - up[i] - down[i] - up[j] - down[j] + 2 * value
            hessian[i, j] = hessian[j, i] = mixed / (2 * h[i] * k[j])
    return float(value), gradient, hessian


@every_family
def test_values_and_derivatives_under_jit_and_vmap(case):
    def logs(arguments, x):
        family = case.make(*arguments)
        values = jnp.stack([getattr(family, method)(x) for method in truths(case)])
        return values, values

    def slopes(arguments, x):
        gradient, values = jax.jacrev(logs, has_aux=True)(arguments, x)
        return gradient, (values, gradient)

    points = np.array(case.points, dtype=float)
    hessians, (values, gradients) = jax.jit(jax.vmap(jax.jacfwd(slopes, has_aux=True)))(
        points[:, 1:], points[:, 0]
    )
    for i, (x, *arguments) in enumerate(points):
        # Derivatives are compared per relative change of each argument, as a fit sees them.
        size = np.where(np.equal(arguments, 0), 1.0, np.abs(arguments))
        for m, (method, truth) in enumerate(truths(case).items()):
            value, gradient, hessian = exact_derivatives(truth, x, arguments)
            where = f"{method} at {x}, {arguments}"
            if value < -330:  # past what 160 digits of 1 - cdf can check
                assert values[i, m] < -300, where
                assert np.isfinite(gradients[i, m]).all(), where
                continue
            # Where a density is exactly 1 its log is 0, and only an absolute error has meaning.
            floor = 1e-14 if abs(value) < 1e-140 else 1e-140
            assert_allclose(values[i, m], value, rtol=1e-10, atol=floor, err_msg=where)
            if gradient is None:
                continue
            for got, want in (
                (gradients[i, m] * size, gradient * size),
                (hessians[i, m] * np.outer(size, size), hessian * np.outer(size, size)),
            ):
                floor = 1e-12 * max(np.abs(want).max(), min(abs(value), 1))
                assert_allclose(got, want, rtol=1e-7, atol=floor, err_msg=where)


CLOSED_FORM = {
    "Gamma",
    "Weibull",
    "Binomial",
    "Poisson",
    "Poisson-log",
    "NegativeBinomial",
    "ZeroInflated",
}


@pytest.mark.parametrize(
    "case",
    [case for case in SCALARS if case.name in CLOSED_FORM],
    ids=lambda case: case.name,
)
def test_derivatives_to_fourth_order(case):
    """Laplace's approximation has a Hessian of this order. A latent's own value moves too."""
    points = np.array(case.points, dtype=float)
    moves = case.name in ("Gamma", "Weibull")
    speeds = np.array([0.4 * moves, 0.7, -0.9][: points.shape[1]])

    def raised(function):
        def higher(t):
            values, slopes = jax.jvp(function, (t,), (1.0,))
            return [*values, slopes[-1]]

        return higher

    def orders(point):
        def along(t):
            x, *arguments = point * (1 + speeds * t)
            return [case.make(*arguments).log_prob(x if moves else point[0])]

        return jnp.stack(raised(raised(raised(raised(along))))(0.0))

    for point, got in zip(points, jax.jit(jax.vmap(orders))(points), strict=True):

        def truth(t, point=point):
            moved = (mp.mpf(a) * (1 + speed * t) for a, speed in zip(point, speeds, strict=True))
            return mp.log(case.density(*moved))

        want = np.array([float(mp.diff(truth, 0, n, h=mp.mpf(1e-20))) for n in range(5)])
        assert_allclose(got, want, rtol=1e-10, atol=1e-13 * np.abs(want).max(), err_msg=str(point))


@pytest.mark.parametrize(
    ("make", "x"),
    [
        (lambda a, b: dist.NegativeBinomial(1 + a, 2 + b), [0, 1, 3]),
        (lambda a, b: dist.NegativeBinomial(a, 2 + b), [0]),
        (lambda a, b: dist.ZeroInflated(a, dist.Poisson(1 + b)), [0, 1, 3]),
        (lambda a, b: dist.ZeroInflated(0.3 + a, dist.Poisson(b)), [0]),
        (lambda a, b: dist.Gamma(2 + a, 1 + b), [2, 0.1]),
        (lambda a, b: dist.Binomial(3, logit=a + b), [0, 2]),
        (lambda a, b: dist.Categorical(logits=jnp.array([a, b, 0])), [0, 1]),
        (
            lambda a, b: dist.HiddenMarkov(
                [1, 0, 0],
                [[0.5 + a, 0.5 - a, 0], [0, 0.5, 0.5], [0, 0, 1]],
                dist.Normal(jnp.array([0, b, 2]), 1),
            ),
            [[0, 1, 2, 2]],
        ),
    ],
)
def test_derivatives_within_a_scan_at_ties_and_edges(make, x):
    """JAX drops custom rules there after one reverse pass. It keeps them in forward mode."""
    x, at = np.array(x, float), np.zeros(2)

    def scanned(arguments):
        def step(carry, value):
            return carry / 2 + arguments / 2, make(*carry).log_prob(value)

        return jax.lax.scan(step, arguments, x)[1].sum()

    def value_and_grad(arguments):
        return jnp.hstack(jax.value_and_grad(scanned)(arguments))

    def forward(arguments):
        def total(arguments):
            return make(*arguments).log_prob(x).sum()

        return jnp.hstack([total(arguments), jax.jacfwd(total)(arguments)])

    got, want = jax.jit(jax.jacrev(value_and_grad))(at), jax.jit(jax.jacfwd(forward))(at)
    assert np.isfinite(want).all()
    assert_allclose(got, want, rtol=1e-12, atol=1e-13)


@every_family
def test_mass_samples_quantiles_and_moments(case):
    arguments = [float(a) for a in case.points[0][1:]]
    family = case.make(*arguments)
    moments = family.expect(lambda x: jnp.stack([jnp.ones_like(x), x, x * x, family.log_prob(x)]))
    assert_allclose(moments[0], 1.0, rtol=1e-10)

    levels = np.array([1e-12, 0.01, 0.2, 0.5, 0.8, 0.99, 1 - 1e-9])
    points = np.asarray(family.quantile(levels))
    cdf = np.array([float(case.cdf(mp.mpf(x), *map(mp.mpf, arguments))) for x in points])
    if family.discrete:
        before = [float(case.cdf(x - 1, *arguments)) for x in points]
        assert (cdf >= levels).all() and (before < levels).all()
    elif case.name != "Clipped":
        assert_allclose(cdf[1:], levels[1:], rtol=1e-10)
        assert_allclose(cdf[0], levels[0], rtol=1e-3)  # a float's spacing at an end of the support

    draws = np.asarray(family.sample(jax.random.key(0), (20_000,)))
    assert draws.dtype.kind == ("i" if family.discrete else "f")
    assert_allclose((draws[:, None] <= points).mean(axis=0), cdf, atol=0.012)

    if case.name == "Cauchy":
        assert np.isnan([moments[1], moments[2], family.mean(), family.variance()]).all()
    else:
        assert_allclose(family.mean(), moments[1], rtol=1e-9)
        assert_allclose(family.variance(), moments[2] - moments[1] ** 2, rtol=1e-9)
    assert_allclose(family.entropy(), -moments[3], rtol=1e-9)
    if case.scipy:
        peer = case.scipy(*arguments)
        got = [family.mean(), family.variance(), family.entropy()]
        assert_allclose(got, [peer.mean(), peer.var(), peer.entropy()], rtol=1e-8)
        assert (family.log_prob(family.mode()) >= family.log_prob(points) - 1e-12).all()


@every_family
def test_outside_the_support(case):
    family = case.make(*case.points[0][1:])
    low, high = float(family.support.low), float(family.support.high)
    x = np.array([low - 1, high + 1, -np.inf, np.inf, np.nan, 0.5, 0.5])
    assert np.isneginf(family.log_prob(x)[:4]).all()
    assert np.isnan(family.log_prob(x)[4])
    if family.discrete:
        assert np.isneginf(family.log_prob(x)[5])


@pytest.mark.parametrize(
    "case",
    [case for case in SCALARS if hasattr(case.make(*case.points[0][1:]), "natural_params")],
    ids=lambda case: case.name,
)
def test_exponential_form(case):
    x, *arguments = (float(a) for a in case.points[0])
    family = case.make(*arguments)
    rebuilt = family.natural_params() @ family.sufficient_stats(x) - family.log_normalizer()
    assert_allclose(rebuilt + family.log_base_measure(x), family.log_prob(x), rtol=1e-12)

    # By the chain rule, dA/d(argument) = E[T] . d(natural)/d(argument).
    free = 1 if case.name in ("Pareto", "NegativeBinomial") else len(arguments)

    def form(moved):
        family = case.make(*moved, *arguments[free:])
        return family.natural_params(), family.log_normalizer()

    natural, normalizer = jax.jit(jax.jacfwd(form))(np.array(arguments[:free]))
    assert_allclose(family.expect(family.sufficient_stats) @ natural, normalizer, rtol=1e-9)
