"""`pmle.log_joint`."""

from collections.abc import Callable, Mapping

from pmle.errors import ModelError
from pmle.models.definition import Levels
from pmle.models.log_joint.definition import LogJoint
from pmle.models.model import Model
from pmle.models.priors import LogPrior


def log_joint(
    params: Mapping[str, object],
    *,
    log_prior: LogPrior | None = None,
    levels: Levels | None = None,
) -> Callable[[Callable[..., object]], Model]:
    """Make a model of a JAX function `f(p, data)` that returns a scalar or a vector of terms.

    The function always gets the whole data, never cut, padded or reordered.

    Args:
        params: each parameter's declaration, such as `pmle.positive()`, by name. It may be nested.
            An array that is declared with `pmle.latent` is integrated out.
        log_prior: a function of `p`, for priors that tie parameters together.
        levels: for some columns, their labels in order.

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

    def decorate(function: Callable[..., object]) -> Model:
        model = LogJoint.of(function, params, log_prior, levels)
        for name, linear in model.linears.items():
            for term in linear.formula.random:
                raise ModelError(
                    f"the formula of {name!r} has a random term for {term.per!r}, which a "
                    "log_joint cannot integrate out: write the model as a story"
                )
        return Model(model)

    return decorate
