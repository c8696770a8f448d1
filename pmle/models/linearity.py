"""Recognise a generalised linear or mixed model from its graph, since one start serves for those.

Each value in the graph gets a `Form`, which says how it depends on the parameters. The rules are in
the manner of disciplined convex programming. Whatever they do not cover counts as nonlinear, which
costs only the time of a search.
"""

import enum
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from pmle import dist
from pmle.dist import support
from pmle.dist.processes import Element
from pmle.models.tracing import graph
from pmle.params.declarations import Declaration, Latent
from pmle.params.layout import Layout
from pmle.params.trees import map_named


class Is(enum.Flag):
    """What can be known about a value. A predictor is linear in the parameters and the effects."""

    FIXED = enum.auto()
    """It depends on no parameter or effect."""
    SHARED = enum.auto()
    """It depends on no column or effect, so it is the same in all rows."""
    PROPORTIONAL = enum.auto()
    """It is something shared times something fixed, so the ratios between rows are known."""
    EFFECT = enum.auto()
    """It is linear in the effects, and has no parameter."""
    LINEAR = enum.auto()
    LOG_LINEAR = enum.auto()
    """Its log is a predictor. A positive parameter is both this and linear."""
    SCALED = enum.auto()
    """It is a predictor times something log-linear, as a standardised residual is."""
    NORMALISER = enum.auto()
    """It is a sum of log-linear values along an axis, as in a softmax."""
    TERM = enum.auto()
    """It is a sum of a linear model's log-likelihood terms, which may be written by hand."""


_NOTHING = Is(0)
_PREDICTOR = Is.LINEAR | Is.SCALED | Is.TERM
_EXPONENTIAL = Is.LOG_LINEAR | Is.SCALED | Is.TERM
_ALIKE = Is.SHARED | Is.PROPORTIONAL
_ADDITIVE = Is.EFFECT | Is.LINEAR | Is.TERM


@dataclass(frozen=True)
class Form:
    """How a value depends on the parameters."""

    flags: Is
    predictor: object = None
    """If the value is a link function of one predictor, an object that stands for that."""


CONSTANT, DATA = Form(~_NOTHING), Form(~Is.SHARED)

_MOVES = {
    *("broadcast_in_dim", "concatenate", "convert_element_type", "copy", "dynamic_slice", "gather"),
    *("dynamic_update_slice", "pad", "reshape", "rev", "scatter", "select_n", "slice", "split"),
    *("squeeze", "stack", "tile", "transpose", "unstack"),
}
"""The primitives that only move or pick values. Their indices and tests must be fixed."""
_SUMS = {"add", "add_any", "cumsum", "reduce_sum", "scatter-add", "sub"}
_PRODUCTS = {"bcoo_dot_general", "dot_general", "mul"}
_POWERS = {"integer_pow", "pow", "reduce_prod", "rsqrt", "sqrt", "square"}
_KEEP_RATIOS = {"broadcast_in_dim", "convert_element_type", "div", "mul", "sqrt"}
_IN_LINKS = {
    *("abs", "add", "broadcast_in_dim", "convert_element_type", "div", "erf", "erfc", "exp"),
    *("expm1", "gt", "log", "log1p", "logistic", "lt", "max", "mul", "ne", "neg", "select_n"),
    *("sub", "tanh"),
}
"""The primitives of which JAX builds the usual links: logit, probit, softplus and the like."""
_FAMILY_METHODS = {"_log_density", "_log_tail", "log_softmax"}
"""Compiled functions whose result is a term. A family's arguments are checked by `suits_glm`."""

_ON_THE_LINE = (dist.Gumbel, dist.Laplace, dist.Logistic, dist.MultivariateNormal, dist.Normal)
_GLM_FAMILIES = (
    *_ON_THE_LINE,
    *(dist.Beta, dist.Dirichlet, dist.Exponential, dist.Gamma, dist.InverseGamma, dist.LogNormal),
    *(dist.Pareto, dist.Uniform, dist.Weibull, dist.Bernoulli, dist.BetaBinomial, dist.Binomial),
    *(dist.Categorical, dist.Geometric, dist.Multinomial, dist.NegativeBinomial, dist.Poisson),
    *(dist.OrderedLogistic, dist.Clipped, dist.Truncated, dist.ZeroInflated),
    *(dist.Mixture, dist.HiddenMarkov),
)
"""The families of the usual regressions. Heavy tails give several maxima, so they are not here."""


def _new(flags: Is) -> Form:
    """A value that is not a link of an earlier predictor, but may be a predictor itself."""
    return Form(flags, object() if flags & (Is.LINEAR | Is.LOG_LINEAR) else None)


def effect() -> Form:
    """The form of a continuous latent, which may be added or, like a frailty, multiplied."""
    return _new(_PREDICTOR | _EXPONENTIAL | Is.EFFECT)


def of_parameters(layout: Layout) -> list[Form]:
    """The forms of the leaves of the parameters."""

    def of(name: str, declared: Declaration) -> Form:
        if type(declared) is Latent:
            return effect()
        if not layout.free[layout.blocks[name].scalars].any():
            return CONSTANT
        return _new(_PREDICTOR | _ALIKE | (Is.LOG_LINEAR if declared.low == 0 else _NOTHING))

    return jax.tree.leaves(map_named(of, layout.declarations))


def _product(a: Is, b: Is) -> Is:
    """What a times b is, by the rules in which a is the one that is closer to linear."""
    if Is.FIXED in a | b:
        return a & b
    found = _EXPONENTIAL if Is.LOG_LINEAR in a & b else _NOTHING
    if Is.LOG_LINEAR in b:
        found |= Is.SCALED | Is.TERM if Is.LINEAR in a else a & Is.TERM
    # An effect may be scaled by its standard deviation or a Cholesky factor, but not by a loading.
    is_loading = Is.LINEAR in b and Is.LOG_LINEAR not in b
    return found | _PREDICTOR if Is.EFFECT in a and Is.SHARED in b and not is_loading else found


def _flags(name: str, equation: JaxprEqn, given: list[Is]) -> Is:
    """What the result of a primitive is, where not all its inputs are fixed."""
    common, first, last = functools.reduce(operator.and_, given), given[0], given[-1]
    if name in _MOVES:
        return common
    if name in _SUMS:
        found = (common & _ADDITIVE) | (Is.SCALED if Is.LINEAR in common else _NOTHING)
        return found | Is.NORMALISER if name == "reduce_sum" and Is.LOG_LINEAR in first else found
    if name == "neg":
        return first & ~Is.LOG_LINEAR
    if name in _PRODUCTS:
        found = _product(first, last) | _product(last, first)
        return found if name == "mul" else found & ~Is.LOG_LINEAR
    if name == "div":
        inverse = last if Is.FIXED in last else last & Is.LOG_LINEAR
        return _product(first, inverse)
    if Is.LINEAR in last and (name == "exp" or (name == "pow" and Is.FIXED in first)):
        return _EXPONENTIAL
    if name in _POWERS and Is.LOG_LINEAR in first and (len(given) == 1 or Is.FIXED in last):
        return _EXPONENTIAL
    if name == "log" and Is.LOG_LINEAR in first:
        return _PREDICTOR
    if name == "pow" and Is.LOG_LINEAR in first and Is.SHARED in last:
        return _EXPONENTIAL  # This is the same model in other terms, as for proportional hazards.
    is_square = name == "square" or (name == "integer_pow" and equation.params["y"] == 2)
    return Is.TERM if (is_square or name == "abs") and Is.SCALED in first else _NOTHING


def _is_link(name: str, equation: JaxprEqn, given: list[Form]) -> bool:
    """Whether a primitive goes on with a link function of one predictor."""
    moving = [form for form in given if Is.FIXED not in form.flags]
    if name not in _IN_LINKS or any(form.predictor is not moving[0].predictor for form in moving):
        return False
    tests = [graph.array_type(atom).dtype == bool for atom in equation.invars]
    is_step = all(test or Is.FIXED in form.flags for test, form in zip(tests, given, strict=True))
    return moving[0].predictor is not None and not is_step and (name != "mul" or len(moving) == 1)


def _result(equation: JaxprEqn, given: list[Form]) -> Form:
    name, flags = equation.primitive.name, [form.flags for form in given]
    common = functools.reduce(operator.and_, flags, ~_NOTHING)
    if Is.FIXED in common or name == "stop_gradient":
        return CONSTANT if Is.SHARED in common else DATA
    found = _flags(name, equation, flags) & ~_ALIKE | common & Is.SHARED
    if Is.SHARED in common or (name in _KEEP_RATIOS and Is.PROPORTIONAL in common):
        found |= Is.PROPORTIONAL
    if name == "div" and Is.LOG_LINEAR in flags[0] and Is.NORMALISER in flags[1]:
        return Form(found, object())
    if not _is_link(name, equation, given):
        return _new(found)
    predictor = next(form.predictor for form in given if Is.FIXED not in form.flags)
    is_test = graph.array_type(equation.outvars[0]).dtype == bool
    return Form(found if is_test else found | Is.TERM, predictor)


def forms(jaxpr: graph.Graph, inputs: Sequence[Form]) -> list[Form]:
    """The form of each output of a graph, given those of its inputs."""
    jaxpr = graph.opened(jaxpr)
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: graph.Atom) -> Form:
        form = CONSTANT if isinstance(atom, Literal) else known.get(atom, CONSTANT)
        # An array that the function holds may be a column of the data.
        return DATA if form is CONSTANT and graph.array_type(atom).size > 1 else form

    for equation in jaxpr.eqns:
        given = [read(atom) for atom in equation.invars]
        if equation.params.get("name") in _FAMILY_METHODS:
            plain = all(form.predictor or Is.FIXED in form.flags for form in given)
            results = [Form(Is.TERM if plain else _NOTHING)] * len(equation.outvars)
        elif equation.params.get("name") == "ndtr" and Is.FIXED not in given[0].flags:
            # The probit's link, which newer versions of JAX build from bit operations.
            predictor = given[0].predictor
            results = [Form(_NOTHING if predictor is None else Is.TERM, predictor)]
        elif (inner := graph.called(equation)) is not None:
            results = forms(inner, given)
        else:
            results = [_result(equation, given) for _ in equation.outvars]
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def suits_glm(family: dist.Distribution | Sequence[dist.Distribution], value: Form = DATA) -> bool:
    """Whether a family, with forms for arguments, is one of a GLM and has a link for each."""
    if isinstance(family, Sequence):
        return all(suits_glm(component, value) for component in family)
    if isinstance(family, Element):  # Other starts hold it at 0, so they could not improve it.
        return True
    if type(family) not in _GLM_FAMILIES:
        return False
    if not value.flags & (Is.LINEAR if type(family) in _ON_THE_LINE else Is.FIXED):
        return False
    return all(
        suits_glm(form) if (allowed := family.ranges[name]) is None else _has_link(form, allowed)
        for name, form in vars(family).items()
        if form is not None
    )


def may_conflict(family: dist.Distribution, *, has_prior: bool) -> bool:
    """Whether a fitted scale can explain away some rows, or the prior, each at its own maximum."""
    loc, scale = (vars(family).get(name) or CONSTANT for name in ("loc", "scale"))
    if Is.FIXED in loc.flags | scale.flags:
        return False
    return has_prior or Is.PROPORTIONAL not in scale.flags


def _has_link(form: Form, allowed: support.Support) -> bool:
    """Whether an argument is a predictor, or comes from one through a link onto its range."""
    if Is.LINEAR in form.flags:
        return True
    if not np.isfinite(allowed.low):
        return False
    is_probability = np.isfinite(allowed.high) or isinstance(allowed, support.Simplex)
    return Is.LOG_LINEAR in form.flags or (is_probability and form.predictor is not None)
