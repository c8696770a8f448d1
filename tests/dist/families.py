"""Every family, written again in mpmath, with the arguments and points to compare at."""

from dataclasses import dataclass

import mpmath as mp
import numpy as np
from scipy import stats

from pmle import dist

mp.mp.dps = 160  # enough for 1 - cdf to keep 50 digits at a tail of 1e-100


@dataclass
class Case:
    name: str
    make: object  # arguments -> a pmle distribution
    density: object  # (x, *arguments) -> mpmath number
    cdf: object
    points: list  # rows of (x, *arguments); the first has ordinary arguments
    scipy: object = None


def grid(*groups):
    return [(x, *arguments) for arguments, xs in groups for x in xs]


def summed(mass, low=0):
    return lambda x, *a: mp.fsum(mass(k, *a) for k in range(low, int(x) + 1))


def logistic(z):
    return 1 / (1 + mp.exp(-z))


def binomial(k, p, n=40):
    return mp.binomial(n, k) * p**k * (1 - p) ** (n - k)


def poisson(k, rate):
    return mp.exp(-rate) * rate**k / mp.factorial(k)


def negative_binomial(k, rate, size):
    return mp.rf(size, k) / mp.factorial(k) * rate**k * size**size / (size + rate) ** (size + k)


def beta_binomial(k, a, b):
    return mp.binomial(30, k) * mp.beta(k + a, 30 - k + b) / mp.beta(a, b)


def gamma_pdf(x, a, s):
    return (x / s) ** (a - 1) * mp.exp(-x / s) / mp.gamma(a) / s


def gamma_cdf(x, a, s):
    return mp.gammainc(a, 0, x / s, regularized=True)


def t_pdf(x, df, loc, s):
    kernel = (1 + ((x - loc) / s) ** 2 / df) ** (-(df + 1) / 2)
    return kernel / (mp.sqrt(df) * mp.beta(df / 2, 0.5) * s)


def t_cdf(x, df, loc, s):
    z = (x - loc) / s
    if abs(z) < 10:
        return 0.5 + z * t_pdf(0, df, 0, 1) * mp.hyp2f1(0.5, (df + 1) / 2, 1.5, -z * z / df)
    tail = mp.betainc(df / 2, 0.5, 0, df / (df + z * z), regularized=True) / 2
    return tail if z < 0 else 1 - tail


def hazard(x, loc, s, shape):
    z = (x - loc) / s
    return mp.exp(-z) if shape == 0 else mp.exp(-mp.log1p(shape * z) / shape)


def ordered_cdf(k, loc, a, b):
    return [0, logistic(a - loc), logistic(b - loc), 1][int(k) + 1]


def softmax(k, a, b):
    return mp.exp([a, b, 0][int(k)]) / (mp.exp(a) + mp.exp(b) + 1)


def inflated(k, p, rate):
    return p * (k == 0) + (1 - p) * poisson(k, rate)


def window(loc, s, low, high):
    return mp.ncdf(high, loc, s) - mp.ncdf(low, loc, s)


def clipped(x, loc, s):
    return {0: mp.ncdf(0, loc, s), 30: mp.ncdf(-30, -loc, s)}.get(x, mp.npdf(x, loc, s))


# fmt: off
SCALARS = [
    Case("Normal", dist.Normal, mp.npdf, mp.ncdf,
         grid(((1, 2), [0.3, 1, 16.8, -41.5, 43.5, -39.01, -38.99]), ((2, 2), [2])), stats.norm),
    Case("StudentT", dist.StudentT, t_pdf, t_cdf,
         grid(((5.5, 1, 2), [0.3, 1, 1.19, 1.21, -7, 1e18, -1e18]), ((1, 1, 1), [1, 3]),
              ((0.3, 0, 1), [0.05, -4, 1e60]), ((300, 0, 1), [-30, 2]), ((1e9, 0, 1), [-3, 1.5])),
         stats.t),
    Case("Cauchy", dist.Cauchy, lambda x, m, s: t_pdf(x, 1, m, s),
         lambda x, m, s: 0.5 + mp.atan((x - m) / s) / mp.pi,
         grid(((1, 2), [0.3, 1, 3, -1e100, 1e100]), ((2, 2), [4])), stats.cauchy),
    Case("Laplace", dist.Laplace, lambda x, m, s: mp.exp(-abs(x - m) / s) / (2 * s),
         lambda x, m, s: mp.exp((x - m) / s) / 2 if x < m else 1 - mp.exp((m - x) / s) / 2,
         grid(((1, 2), [0.3, 1.5, -460, 460])), stats.laplace),
    Case("Logistic", dist.Logistic,
         lambda x, m, s: logistic((x - m) / s) * logistic((m - x) / s) / s,
         lambda x, m, s: logistic((x - m) / s), grid(((1, 2), [0.3, 1, -460, 460])),
         stats.logistic),
    Case("Gumbel", dist.Gumbel,
         lambda x, m, s: hazard(x, m, s, 0) * mp.exp(-hazard(x, m, s, 0)) / s,
         lambda x, m, s: mp.exp(-hazard(x, m, s, 0)),
         grid(((1, 2), [0.3, 1, -9.8, 41.1, 460])), stats.gumbel_r),
    Case("GEV", dist.GEV,
         lambda x, m, s, k: hazard(x, m, s, k) ** (k + 1) * mp.exp(-hazard(x, m, s, k)) / s,
         lambda *a: mp.exp(-hazard(*a)),
         grid(((1, 2, 0.2), [0.3, 1, -5.6, 1e21]), ((1, 2, 0), [0.3, -9, 400]),
              ((1, 2, 1e-9), [3]), ((1, 2, -0.3), [7.6, -20]), ((0, 1, 0.01), [1.99, 2.01])),
         lambda m, s, k: stats.genextreme(-k, m, s)),
    Case("GeneralizedPareto", dist.GeneralizedPareto,
         lambda x, m, s, k: hazard(x, m, s, k) ** (k + 1) / s, lambda *a: 1 - hazard(*a),
         grid(((1, 2, 0.2), [1.3, 1e21]), ((1e-30, 2, 0), [3e-30]), ((0, 2, 0), [3, 460]),
              ((1, 2, -0.3), [7.6])),
         lambda m, s, k: stats.genpareto(k, m, s)),
    Case("LogNormal", dist.LogNormal, lambda x, m, s: mp.npdf(mp.log(x), m, s) / x,
         lambda x, m, s: mp.ncdf(mp.log(x), m, s),
         grid(((1, 0.5), [0.3, 2, 7e-5, 1e5]), ((1, 1), [1])),
         lambda m, s: stats.lognorm(s, scale=np.exp(m))),
    Case("Exponential", dist.Exponential, lambda x, r: r * mp.exp(-r * x),
         lambda x, r: -mp.expm1(-r * x), grid(((2,), [0.3, 2, 1e-100, 115])),
         lambda r: stats.expon(scale=1 / r)),
    Case("Gamma", dist.Gamma, gamma_pdf, gamma_cdf,
         grid(((2.5, 3), [0.3, 7.5, 1e-39, 700]), ((2, 2), [2, 4]), ((1, 1), [1]),
              ((0.01, 1), [1e-30, 0.009, 0.011, 30]), ((5000, 1), [3700, 4999, 5001, 6600])),
         lambda a, s: stats.gamma(a, scale=s)),
    Case("InverseGamma", dist.InverseGamma, lambda x, a, s: gamma_pdf(1 / x, a, 1 / s) / x**2,
         lambda x, a, s: 1 - gamma_cdf(1 / x, a, 1 / s),
         grid(((5.5, 3), [0.3, 2, 0.0125, 1e18]), ((2, 2), [1, 2])),
         lambda a, s: stats.invgamma(a, scale=s)),
    Case("Weibull", dist.Weibull,
         lambda x, k, s: k / s * (x / s) ** (k - 1) * mp.exp(-((x / s) ** k)),
         lambda x, k, s: -mp.expm1(-((x / s) ** k)),
         grid(((1.5, 2), [0.3, 2, 1e-66, 75]), ((1, 1), [1])),
         lambda k, s: stats.weibull_min(k, scale=s)),
    Case("Pareto", dist.Pareto, lambda x, k, m: k * m**k / x ** (k + 1),
         lambda x, k, m: 1 - (m / x) ** k, grid(((4.5, 2), [2.3, 2.0000001, 1e22]), ((2, 2), [3])),
         lambda k, m: stats.pareto(k, scale=m)),
    Case("Beta", dist.Beta, lambda x, a, b: x ** (a - 1) * (1 - x) ** (b - 1) / mp.beta(a, b),
         lambda x, a, b: mp.betainc(a, b, 0, x, regularized=True),
         grid(((2, 8), [0.3, 0.2, 1e-50, 1 - 1e-12]), ((2, 2), [0.5, 0.1]), ((1, 1), [0.4]),
              ((0.05, 0.05), [1e-9, 0.5, 0.9]), ((0.02, 30), [1e-4, 1e-3, 0.5]),
              ((900, 700), [0.31, 0.5625, 0.8])), stats.beta),
    Case("Uniform", dist.Uniform, lambda x, a, b: 1 / (b - a), lambda x, a, b: (x - a) / (b - a),
         grid(((0, 3), [0.3, 2.999999]), ((1e-100, 3), [3e-100])),
         lambda a, b: stats.uniform(a, b - a)),
    Case("Bernoulli", dist.Bernoulli, lambda k, p: binomial(k, p, 1),
         summed(lambda k, p: binomial(k, p, 1)), grid(((0.3,), [0, 1]), ((1e-100,), [0, 1])),
         stats.bernoulli),
    Case("Bernoulli-logit", lambda z: dist.Bernoulli(logit=z),
         lambda k, z: binomial(k, logistic(z), 1),
         summed(lambda k, z: binomial(k, logistic(z), 1)),
         grid(((0.3,), [0, 1]), ((0,), [0, 1]), ((230,), [0, 1]), ((-230,), [0, 1]))),
    Case("Binomial", lambda p: dist.Binomial(40, p), binomial, summed(binomial),
         grid(((0.3,), [0, 12, 39, 40]), ((0.5,), [20]), ((0.003,), [0, 39])),
         lambda p: stats.binom(40, p)),
    Case("Binomial-logit", lambda z: dist.Binomial(40, logit=z),
         lambda k, z: binomial(k, logistic(z)),
         summed(lambda k, z: binomial(k, logistic(z))), grid(((0.3,), [0, 12]), ((5.7,), [0, 39]))),
    Case("BetaBinomial", lambda a, b: dist.BetaBinomial(30, a, b), beta_binomial,
         summed(beta_binomial),
         grid(((2, 8), [0, 6, 29]), ((2, 2), [15]), ((3e9, 7e9), [9, 29]), ((0.1, 2e4), [0, 29])),
         lambda a, b: stats.betabinom(30, a, b)),
    Case("Poisson", dist.Poisson, poisson, summed(poisson),
         grid(((3.5,), [0, 3, 4, 95]), ((4,), [3, 4]), ((230,), [0, 230]), ((1e-20,), [0, 4])),
         stats.poisson),
    Case("Poisson-log", lambda z: dist.Poisson(log_rate=z), lambda k, z: poisson(k, mp.exp(z)),
         summed(lambda k, z: poisson(k, mp.exp(z))), grid(((1.2,), [0, 3, 95]), ((-50,), [0, 3]))),
    Case("Geometric", dist.Geometric, lambda k, p: p * (1 - p) ** k,
         lambda k, p: 1 - (1 - p) ** (k + 1),
         grid(((0.3,), [0, 3, 640]), ((1e-30,), [0, 7])), lambda p: stats.geom(p, loc=-1)),
    Case("NegativeBinomial", dist.NegativeBinomial, negative_binomial, summed(negative_binomial),
         grid(((3.5, 2), [0, 3, 510]), ((2, 2), [1, 2]), ((4, 1e12), [0, 4, 60]),
              ((5, 0.02), [0, 90])),
         lambda m, r: stats.nbinom(r, r / (r + m))),
    Case("Categorical", lambda a, b: dist.Categorical(logits=[a, b, 0.0]), softmax, summed(softmax),
         grid(((0.3, -1), [0, 1, 2]), ((0, 0), [1]), ((230, 1), [0, 1]))),
    Case("OrderedLogistic", lambda m, a, b: dist.OrderedLogistic(m, [a, b]),
         lambda k, *a: ordered_cdf(k, *a) - ordered_cdf(k - 1, *a), ordered_cdf,
         grid(((0.3, -1, 1), [0, 1, 2]), ((230, -1, 1), [0, 1]), ((-230, -1, 1), [1, 2]))),
    Case("Mixture", lambda w, m: dist.Mixture([w, 1 - w], dist.Normal([0.0, m], 1.0)),
         lambda x, w, m: w * mp.npdf(x) + (1 - w) * mp.npdf(x, m),
         lambda x, w, m: w * mp.ncdf(x) + (1 - w) * mp.ncdf(x, m),
         grid(((0.3, 4), [0.3, -21, 25]), ((0.5, 0), [0]))),
    Case("Mixture-list",
         lambda w, r: dist.Mixture([w, 1 - w], [dist.Poisson(r), dist.Geometric(0.5)]),
         lambda k, w, r: w * poisson(k, r) + (1 - w) * mp.mpf(0.5) ** (k + 1),
         summed(lambda k, w, r: w * poisson(k, r) + (1 - w) * mp.mpf(0.5) ** (k + 1)),
         grid(((0.3, 4), [0, 3, 300]))),
    Case("ZeroInflated", lambda p, r: dist.ZeroInflated(p, dist.Poisson(r)), inflated,
         summed(inflated),
         grid(((0.3, 3.5), [0, 3, 95]))),
    Case("Truncated", lambda m, s: dist.Truncated(dist.Normal(m, s), 1.0, 30.0),
         lambda x, m, s: mp.npdf(x, m, s) / window(m, s, 1, 30),
         lambda x, m, s: window(m, s, 1, x) / window(m, s, 1, 30),
         grid(((2, 3), [1.3, 1.000001, 29]), ((-15, 1), [1.02, 4]), ((45, 1), [29.9, 25])),
         lambda m, s: stats.truncnorm((1 - m) / s, (30 - m) / s, m, s)),
    Case("Truncated-count", lambda r: dist.Truncated(dist.Poisson(r), low=1),
         lambda k, r: poisson(k, r) / -mp.expm1(-r),
         summed(lambda k, r: poisson(k, r) / -mp.expm1(-r), 1),
         grid(((2.5,), [1, 3, 80]), ((1e-9,), [2]))),
    Case("Clipped", lambda m, s: dist.Clipped(dist.Normal(m, s), 0.0, 30.0), clipped,
         lambda x, m, s: 1 if x >= 30 else mp.ncdf(x, m, s),
         grid(((1, 2), [0, 0.3, 30]), ((21, 1), [0]))),
]
# fmt: on
