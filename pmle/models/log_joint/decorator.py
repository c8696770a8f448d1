"""`pmle.log_joint`."""

from collections.abc import Callable, Mapping
from typing import Literal

from pmle.errors import ModelError
from pmle.models.definition import Levels
from pmle.models.log_joint.definition import LogJoint
from pmle.models.log_joint.numeric import NumericLogJoint
from pmle.models.model import Model
from pmle.models.priors import LogPrior


def log_joint(
    params: Mapping[str, object],
    *,
    log_prior: LogPrior | None = None,
    levels: Levels | None = None,
    derivatives: Literal["automatic", "numeric"] = "automatic",
) -> Callable[[Callable[..., object]], Model]:
    """Make a model of a JAX function `f(p, data)` that returns a scalar or a vector of terms.

    The function always gets the whole data, never cut, padded or reordered.

    Args:
        params: each parameter's declaration, such as `pmle.positive()`, by name. It may be nested.
            An array that is declared with `pmle.latent` is integrated out.
        log_prior: a function of `p`, for priors that tie parameters together.
        levels: for some columns, their labels in order.
        derivatives: with "numeric", the function and `log_prior` may be any Python code, such as
            NumPy or SciPy. They get NumPy arrays, and derivatives are finite differences.

    Returns:
        A decorator that turns the function into a `Model`.

    >>> import pmle
    >>> @pmle.log_joint({"rate": pmle.positive()})
    ... def arrivals(p, data):
    ...     return pmle.dist.Poisson(p["rate"]).log_prob(data["count"])
    >>> print(pmle.fit(arrivals, {"count": [1, 2, 6]}).params["rate"].round(9))
    3.0
    """
    if callable(params):
        raise ModelError('log_joint needs the parameters: @pmle.log_joint({"mu": pmle.real()})')
    if derivatives not in ("automatic", "numeric"):
        raise ModelError(f'derivatives must be "automatic" or "numeric", not {derivatives!r}')

    def decorate(function: Callable[..., object]) -> Model:
        kind = NumericLogJoint if derivatives == "numeric" else LogJoint
        model = kind.of(function, params, log_prior, levels)
        for name in [*model.latents, *model.linears] if derivatives == "numeric" else ():
            raise ModelError(
                f'derivatives="numeric" allows no pmle.latent or pmle.linear, such as {name!r}, '
                "since those need JAX. Declare it as pmle.real, or write the model in jax.numpy."
            )
        for name, linear in model.linears.items():
            for term in linear.formula.random:
                raise ModelError(
                    f"the formula of {name!r} has a random term for {term.per!r}, which a "
                    "log_joint cannot integrate out: write the model as a story"
                )
        return Model(model)

    return decorate
