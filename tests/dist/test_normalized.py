"""`Normalized`, against closed forms, SciPy and mpmath. Each batch of cases compiles once."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import pmle
from pmle import dist
from pmle.numerics.compiling import jit_for_few_runs
from pmle.numerics.graphs.hoisting import hoisted
from pmle.numerics.normalizing.integrand import Integrand

INF = np.inf


def test_narrow_peaks_and_steps_in_any_units():
    unit = np.array([1e-30, 1.0, 1.0, 1e30])
    centre, width = np.array([[3.7, 500.0, 999.99, 0.01], [1e-5, 1e-4, 1e-3, 1e-7]]) * unit

    def log_f(x):
        def add_peak(total, shift):
            return total + jax.scipy.stats.norm.pdf(x, centre - shift * width, width), None

        peaks = jax.lax.scan(add_peak, jnp.zeros(4), np.array([0.0, 1e3]))[0]
        box = jnp.where(jnp.abs(x - 123 * unit) < 1e-3 * unit, 500 / unit, 0.0)
        return jnp.log(1e-3 / unit + peaks + box)

    assert_allclose(dist.Normalized(log_f, 0, 1000 * unit).log_normalizer(), np.log(4), atol=1e-9)


def test_a_histogram_and_a_comb():
    heights, edges = np.random.default_rng(0).random(100), np.linspace(0, 8 * np.pi, 101)

    def log_f(x):
        steps = jnp.log(jnp.asarray(heights)[jnp.searchsorted(edges, x) - 1])
        return steps + np.array([0, 1e5]) * (0.6 * jnp.cos(x) + 0.8 * jnp.sin(x) - 1)

    at_peaks = heights[np.searchsorted(edges, np.arctan2(0.8, 0.6) + 2 * np.pi * np.arange(4)) - 1]
    expected = 2 * np.pi * np.array([4 * heights.mean(), at_peaks.sum() * special.i0e(1e5)])
    assert_allclose(dist.Normalized(log_f, 0, 8 * np.pi).log_normalizer(), np.log(expected), 1e-9)


def test_singular_ends_and_heavy_tails():
    """Beta, gamma and beta prime densities, as x^(a - 1) (1 + c x)^b exp(-rate x)."""
    a, b, c, rate, high = np.transpose(
        [(0.1, -0.5, -1, 0, 1), (3, 0, 0, 1e20, INF), (0.5, 0, 0, 1e-9, INF), (2, -2.7, 1, 0, INF)]
    )
    frozen = stats.beta(0.1, 0.5), stats.gamma(3, 0, 1e-20), stats.gamma(0.5, 0, 1e9)
    frozen += (stats.betaprime(2, 0.7),)
    family = dist.Normalized(
        lambda x: (a - 1) * jnp.log(x) + b * jnp.log1p(c * x) - rate * x, 0, high
    )

    def scipy(method, *values):
        columns = [[value[:, k] for value in values] for k in range(4)]
        return np.transpose([getattr(d, method)(*x) for d, x in zip(frozen, columns, strict=True)])

    q = np.tile([[1e-8], [0.02], [0.5], [0.999]], 4)
    x = scipy("ppf", q)
    assert_allclose(family.log_prob(x), scipy("logpdf", x), atol=1e-8)
    assert_allclose(family.log_cdf(x), scipy("logcdf", x), rtol=1e-7)
    assert_allclose(family.log_sf(x), scipy("logsf", x), rtol=1e-7)
    assert_allclose(family.log_sf(100 * x)[:3, 1], frozen[1].logsf(100 * x[:3, 1]), 1e-7)
    assert_allclose(family.quantile(q), x, rtol=1e-6)
    assert_allclose(family.mean(), [*scipy("mean")[:3], np.nan], rtol=1e-8)
    assert (family.log_prob(-1.0) == -INF).all()


def test_a_truncated_crystal_ball():
    def log_f(x, log=jnp.log, where=jnp.where):
        return where(x > -1, -(x**2) / 2, 3 * log(3.0) - 0.5 - 3 * log(abs(2 - x)))

    def mass(*points):
        def density(x):
            return mpmath.exp(log_f(x, mpmath.log, lambda test, a, b: a if test else b))

        return float(mpmath.quad(density, points))

    family = dist.Truncated(dist.Normalized(log_f, -INF, INF), -4.0, 1.5)
    assert_allclose(family.log_prob(0.0), -np.log(mass(-4, -1, 1.5)), rtol=1e-9)
    assert_allclose(family.quantile(mass(-4, -2) / mass(-4, -1, 1.5)), -2, rtol=1e-8)


def test_a_cliff_and_peaks_far_apart():
    def log_f(x):
        gumbel, far = -x - jnp.exp(-x), -(((x - 1e5) / 0.01) ** 2) / 2
        return jnp.logaddexp(gumbel, far)

    found = dist.Normalized(log_f, -INF, INF).log_normalizer()
    assert_allclose(found, np.log1p(0.01 * np.sqrt(2 * np.pi)), atol=1e-9)


def test_derivatives_follow_a_step_and_a_singular_bound():
    def by_quadrature(p):
        def log_f(x):
            return jnp.where(x < p[0] ** 2, p[1], 0.0) + p[2] * jnp.log(x - p[3])

        return dist.Normalized(log_f, p[3], 3.0).log_normalizer()

    def closed_form(p):
        before, whole = (jnp.array([p[0] ** 2, 3.0]) - p[3]) ** (p[2] + 1) / (p[2] + 1)
        return jnp.log(whole + jnp.expm1(p[1]) * before)

    def derivatives(function):
        both = jax.jacfwd(lambda p: (jax.grad(function)(p),) * 2, has_aux=True)
        return np.append(*jit_for_few_runs(both)(jnp.array([1.3, 0.8, -0.6, 1.0])))

    assert_allclose(derivatives(by_quadrature), derivatives(closed_form), atol=1e-7)


def test_derivatives_follow_the_jumps_of_a_wrapped_phase():
    def log_f(x, start):
        phase = x - start
        return phase % 2 + jnp.arctan2(jnp.sin(phase), jnp.cos(phase))

    def log_total(start):
        return dist.Normalized(lambda x: log_f(x, start), 0.0, 5.0).log_normalizer()

    with jax.enable_x64():
        value, slope = jax.jit(jax.value_and_grad(log_total))(0.3)
        # Shifting the whole function changes its integral only at the two ends.
        expected = jnp.exp(log_f(0.0, 0.3) - value) - jnp.exp(log_f(5.0, 0.3) - value)
        assert float(slope) == pytest.approx(float(expected), rel=1e-7)


def test_an_integral_that_cannot_be_trusted_is_nan():
    def log_f(x, power, offset, frequency):
        return power * jnp.log(x) + jnp.log(offset + jnp.cos(frequency * x))

    # The first is sound. Then two diverge, one is negative in places, and one needs more panels.
    *arguments, high = np.transpose(
        [(1, 1, 0, 1), (-1, 1, 0, 1), (-0.5, 1, 0, INF), (0, 0.5, 1, 5), (0, 2, 5000, 1)]
    )
    found = jit_for_few_runs(
        lambda: dist.Normalized(lambda x: log_f(x, *arguments), 0, high).log_prob(0.5)
    )
    assert_allclose(found(), [0, *[np.nan] * 4], atol=1e-12)


def test_a_fit_with_a_covariate_matches_the_exponential():
    t = np.linspace(-1, 1, 30)
    data = {"t": t, "x": np.random.default_rng(0).exponential(np.exp(-t))}

    def fit(family):
        @pmle.story({"slope": pmle.real(init=0.0)})
        def waits(p, row):
            row.draw("x", family(jnp.exp(p["slope"] * row["t"])))

        found = pmle.fit(waits, data, starts=1)
        assert not found.findings
        return found.params["slope"], found.stderr["slope"], found.log_likelihood

    unnormalised = fit(lambda rate: dist.Normalized(lambda x: -rate * x, 0.0, INF))
    assert_allclose(unnormalised, fit(dist.Exponential), rtol=1e-8)


def test_a_search_for_the_constant_leaves_the_loop_over_chunks():
    def log_prob(rate, x):
        return dist.Normalized(lambda x: -rate * x, 0.0, 1.0).log_prob(x)

    def loops(function):
        per_chunk = hoisted(function, jnp.ones(3))
        return str(jax.make_jaxpr(per_chunk)(jnp.ones(3))).count("while[")

    def check(rate):
        assert loops(lambda x: log_prob(rate, x)) == 0 < loops(lambda x: log_prob(x, x))

    jax.eval_shape(check, 2.0)


def test_refusals():
    with pytest.raises(pmle.ModelError, match="from 1 to inf: its integral diverges"):
        dist.Normalized(lambda x: -jnp.log(x), 1, INF)
    with pytest.raises(pmle.ModelError, match="must be below its high"):
        dist.Normalized(jnp.sin, 1, 0)
    with pytest.raises(pmle.ModelError, match="must be a function"):
        dist.Normalized(2.0, 0, 1)
    with pytest.raises(pmle.ModelError, match="write a story"):
        pmle.iid(dist.Normalized)
    with pytest.raises(pmle.ModelError, match="give a list of them"):
        jax.eval_shape(
            lambda b: dist.Mixture([0.5, 0.5], dist.Normalized(lambda x: b * x, 0, 1)), np.ones(2)
        )


def test_a_formula_may_fail_only_where_there_is_no_mass():
    # The logistic overflows harmlessly. Then mass is lost to overflow, and a density is negative.
    power, rate, slope = np.transpose([(2, 0, 0), (1, 0.01, 0), (1, 1, -1 / 3)])

    def log_f(x):
        return jnp.log(jnp.exp(x) / (1 + jnp.exp(x)) ** power * (1 + slope * x)) - rate * x

    found = jit_for_few_runs(lambda: dist.Normalized(log_f, 0, INF).log_normalizer())
    assert_allclose(found(), [np.log(0.5), np.nan, np.nan], rtol=1e-9)


def test_a_variance_about_no_mean_is_nan():
    cauchy = jit_for_few_runs(
        lambda: dist.Normalized(lambda x: -jnp.log1p(x**2), -INF, INF).expect(lambda x: x + np.nan)
    )
    assert np.isnan(cauchy())


def test_a_branch_that_is_not_taken_has_no_derivative():
    @jax.jit
    def tail(x, a, n):
        return jnp.where(x > -a, 0.0, n * jnp.log(n / a) - a**2 / 2 - n * jnp.log(n / a - a - x))

    def crystal_ball(p):
        f = Integrand.of(lambda x: tail(x, *p) - jnp.where(x < 9, x**2 / 2 * (x > -p[0]), 0.0))
        return f(jnp.array([-3.0, 4.0])).sum()

    def closed_form(p):
        a, n = p
        return n * jnp.log(n / (n - a**2 + 3 * a)) - a**2 / 2 - 8

    for derivative in (jax.grad, jax.hessian):
        found, expected = (
            jit_for_few_runs(derivative(each))(np.array([1.2, 2.5]))
            for each in (crystal_ball, closed_form)
        )
        assert_allclose(found, expected, rtol=1e-12)


def test_a_missed_peak_is_refused_or_remarked_on():
    def comb(x):  # Its four peaks have a mass of 1 each.
        return jnp.logaddexp(0.0, jax.scipy.stats.norm.logpdf(x % 25, 7.3, 1e-3))

    with pytest.raises(pmle.ModelError, match="a narrow peak that the quadrature missed"):
        dist.Normalized(comb, 0, 100)

    @pmle.story({})
    def pulses(p, row):
        row.draw("x", dist.Normalized(comb, 0, 100))

    (remark,) = pmle.fit(pulses, {"x": np.linspace(0, 100, 1000)}).findings
    assert remark.kind == "quadrature" and f"about {1000 * np.log(1.04):.2g}:" in remark.message
