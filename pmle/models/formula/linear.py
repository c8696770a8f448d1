"""`pmle.linear`, the declaration of a linear predictor."""

from dataclasses import dataclass

from pmle.errors import ModelError
from pmle.models.formula.terms import Formula, expand
from pmle.params.declarations import Declaration, Prior


@dataclass(frozen=True, eq=False, kw_only=True)
class Linear(Declaration):
    """The parameters of a formula. Which they are depends on the data, and a `Design` says."""

    formula: Formula
    cutpoints: str | None = None
    """The parameter that takes the intercept's place, if one does."""


def linear(formula: str, *, prior: Prior | None = None) -> Linear:
    """Declare a linear predictor, whose value is `row.linear(name)` or `data.linear(name)`.

    Args:
        formula: the right-hand side of a formula of R or lme4, such as "dose * sex + (1 | site)".
        prior: a distribution over the coefficients of the fixed terms, the intercept's too.

    Returns:
        A declaration, to be placed in a model's dict of parameters. It stands for the vector
        "coef", and for the sd or the covariance of each random term and each smooth.

    >>> import pmle
    >>> @pmle.story({"mu": pmle.linear("arm"), "sd": pmle.positive()})
    ... def trial(p, row):
    ...     row.draw("y", pmle.dist.Normal(row.linear("mu"), p["sd"]))
    >>> fit = pmle.fit(trial, {"arm": ["a", "a", "b", "b"], "y": [1.0, 3.0, 6.0, 8.0]})
    >>> fit.params["mu"]["coef"].round(6)
    array([2., 5.])
    """
    if not isinstance(formula, str):
        raise ModelError(f'a formula is text, such as "x + (1 | site)", not {formula!r}')
    return Linear("linear", (), prior=prior, formula=expand(formula))
