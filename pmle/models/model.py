"""`pmle.Model`: what every kind of model offers its user."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Self, TypeVar

import numpy as np

from pmle.data.dataset import as_dataset
from pmle.errors import ModelError
from pmle.models.definition import Definition, Labels
from pmle.numerics.settings import pmle_settings
from pmle.params.layout import leaves


class Model:
    """A description of how data came about. Make one with `pmle.log_joint` or `pmle.story`.

    A model is immutable and can be pickled. Each call uses its function as it stands then, with
    the globals, closures and helpers that it reads.
    """

    _definition: Definition

    def __init__(self, definition: Definition) -> None:
        vars(self).update(_definition=definition, __doc__=definition.function.__doc__)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a model is immutable")

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        parameters = ", ".join(leaves(self._definition.declarations))
        return f"<pmle.{self._definition.kind} {self.name}({parameters})>"

    @property
    def name(self) -> str:
        """The name of the model's function."""
        return self._definition.name

    @property
    def levels(self) -> Mapping[str, Labels]:
        """The levels of each coded column. A fit's model has those found in its data too."""
        return MappingProxyType(self._definition.levels)

    def fix(self, values: Mapping[str, object]) -> Self:
        """The same model, with some parameters held constant.

        Args:
            values: a value for each of those parameters, or for entries such as "beta[age]".

        >>> import pmle
        >>> centred = pmle.iid(pmle.dist.Normal).fix({"loc": 0.0})
        >>> print(pmle.fit(centred, [-2.0, 2.0]).params["scale"].round(6))
        2.0
        """
        return type(self)(self._definition.fix(values))

    def log_prob(self, params: Mapping[str, object], data: object) -> np.ndarray:
        """The log-likelihood terms of the data at some parameter values.

        Args:
            params: a value for each parameter that is not fixed.
            data: anything that `pmle.fit` takes.

        >>> import pmle
        >>> pmle.iid(pmle.dist.Exponential).log_prob({"rate": 1.0}, [1.0, 2.0])
        array([-1., -2.])
        """
        with pmle_settings():
            return self._definition.afresh().terms(params, as_dataset(data))


def definition_of(model: object) -> Definition:
    """What lies behind a model. Anything else is refused."""
    if not isinstance(model, Model):
        raise ModelError(
            f"expected a model made by pmle.log_joint, pmle.story or pmle.iid, not {model!r}"
        )
    return model._definition


Kind = TypeVar("Kind", bound=Model)


def redefined(model: Kind, definition: Definition) -> Kind:
    """A model of the same kind with another definition, such as one that has met the data."""
    return type(model)(definition)
