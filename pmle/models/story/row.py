"""`Row`, the object through which a story's function reads covariates and declares variables."""

from dataclasses import dataclass
from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pmle.data.text import Text
from pmle.dist.processes import Process, Structure
from pmle.errors import ModelError
from pmle.models.story.sequence.memory import Memory
from pmle.models.tracing.operators import as_flag
from pmle.numerics.arrays import PyTree


class Family(Protocol):
    """A distribution from `pmle.dist`, or any other object that has `log_prob`."""

    def log_prob(self, x: Array, /) -> Array:
        """The log density or mass at x."""


@dataclass(frozen=True)
class Declared:
    """One call of `row.draw` or `row.latent`."""

    name: str
    family: Family
    latent: bool = False
    flag: Array | None = None
    """Whether the value is right-censored."""
    upper: str | None = None
    per: str | None = None
    along: str | None = None
    process: Structure | None = None


class Listener(Protocol):
    """What a `Row` passes its calls to while the story is traced."""

    def value(self, name: str) -> Array | Text:
        """The value of a covariate, or of a variable that has been declared."""

    def code(self, name: str) -> Array:
        """The position of that value among its levels."""

    def linear(self, name: str) -> Array:
        """The value of a linear predictor."""

    def declare(self, declared: Declared) -> None:
        """Record a draw or a latent."""

    def add(self, term: Array) -> None:
        """Record a term of `row.add`."""

    @property
    def memory(self) -> Memory:
        """What records the values that pass from row to row."""


class Row:
    """One row of the data, as a story's function sees it.

    A value is a JAX array, or a `Text` if its column holds text. The data decide which, so the
    methods that return one are typed `Any`.
    """

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def __getitem__(self, name: str | list[str]) -> Any:
        """Read a covariate, which is a column that is given and not modelled.

        Args:
            name: a column's name, or a list of names.

        Returns:
            The row's value. A 2-D column, or a list of names, gives a vector.

        >>> import pmle
        >>> @pmle.story({"rate": pmle.positive()})
        ... def claims(p, row):
        ...     row.draw("count", pmle.dist.Poisson(p["rate"] * row["years"]))
        >>> claims.predict({"rate": 0.5}, "count", {"years": [2.0, 6.0]}).round(6)
        array([1., 3.])
        """
        if isinstance(name, list):
            return jnp.stack([self[one] for one in name], axis=-1)
        return self._listener.value(name)

    def code(self, name: str) -> Array:
        """Read a value as its position among its levels, for use as an index.

        Args:
            name: a covariate, or a variable that has been declared.

        Returns:
            A whole number that counts from 0.

        >>> import pmle
        >>> @pmle.story({"rate": pmle.positive("site")})
        ... def visits(p, row):
        ...     row.draw("count", pmle.dist.Poisson(p["rate"][row.code("site")]))
        >>> visits.predict({"rate": [1.0, 4.0]}, "count", {"site": ["b", "a"]}).round(6)
        array([4., 1.])
        """
        return self._listener.code(name)

    def linear(self, name: str) -> Array:
        """Compute a linear predictor, with its offsets and its random effects.

        Args:
            name: a parameter that is declared with `pmle.linear`.

        Returns:
            A number, which the story may use in any way.

        >>> import pmle
        >>> @pmle.story({"mu": pmle.linear("dose")})
        ... def response(p, row):
        ...     row.draw("y", pmle.dist.Normal(row.linear("mu") ** 2, 1.0))
        >>> response.predict({"mu": {"coef": [1.0, 0.5]}}, "y", {"dose": [2, 4]}).round(6)
        array([4., 9.])
        """
        return self._listener.linear(name)

    def draw(
        self,
        name: str,
        d: Family,
        *,
        right_censored: str | ArrayLike | None = None,
        upper: str | None = None,
    ) -> Any:
        """Declare that a column is drawn from a distribution.

        Args:
            name: the column.
            d: a distribution from `pmle.dist`, or any other object that has `log_prob`.
            right_censored: a condition, or the name of a column that holds one. Where it is true,
                the variable is only known to exceed the value in its column.
            upper: the name of another column. The variable is known to lie between its column and
                that one, ends included. Equal ends are an exact value, and a missing end is open.

        Returns:
            The variable's value, which later draws may depend on.

        >>> import pmle
        >>> @pmle.story({"rate": pmle.positive()})
        ... def lifetime(p, row):
        ...     row.draw("time", pmle.dist.Exponential(p["rate"]), right_censored="alive")
        >>> data = {"time": [1.0, 3.0, 4.0], "alive": [False, False, True]}
        >>> print(pmle.fit(lifetime, data).params["rate"].round(6))
        0.25
        """
        if right_censored is not None and upper is not None:
            raise ModelError(f"{name!r} takes right_censored or upper, not both")
        if upper is not None and not isinstance(upper, str):
            raise ModelError(f"upper= of {name!r} must be the name of a column")
        flag = self[right_censored] if isinstance(right_censored, str) else right_censored
        flag = None if flag is None else jnp.asarray(as_flag(flag))
        return self._declare(Declared(name, d, flag=flag, upper=upper))

    def latent(
        self, name: str, d: Family | Process, *, per: str | None = None, along: str | None = None
    ) -> Any:
        """Declare a variable that has no column, and so is summed or integrated out.

        Args:
            name: the name by which `posterior` and `sample` know it.
            d: its distribution.
            per: the name of a column. All rows that have the same value in it share one draw, as
                with a random effect. `d` must then be the same for all of those rows.
            along: the name of a column of times or places, if `d` is an `AR1`, a `RandomWalk` or a
                `MarkovField`. One draw is then a vector over that column's values, of which each
                row gets its own element. With `per` too, each group has its own vector.

        Returns:
            The variable's value, which later draws may depend on.

        >>> import pmle
        >>> @pmle.story({"share": pmle.unit_interval()})
        ... def screening(p, row):
        ...     ill = row.latent("ill", pmle.dist.Bernoulli(p["share"]))
        ...     row.draw("positive", pmle.dist.Bernoulli(0.1 + 0.8 * ill))
        >>> screening.posterior({"share": 0.1}, "ill", {"positive": [1]}).probs.round(6)
        array([[0.5, 0.5]])
        """
        if along is None:
            return self._declare(Declared(name, d, latent=True, per=per))  # type: ignore[arg-type]
        if not isinstance(along, str) or along == per:
            raise ModelError(f"along= of {name!r} must name a column, and another one than per=")
        if not isinstance(d, Process):
            raise ModelError(
                f"{name!r} lies along {along!r}, so it needs an AR1, a RandomWalk or a "
                f"MarkovField. For independent draws, use per={along!r}."
            )
        declared = Declared(name, d.element(), True, per=per, along=along, process=d.structure)
        return self._declare(declared)

    def add(self, log_term: ArrayLike) -> None:
        """Add any other term to the row's log-density. A story that does so cannot be sampled.

        Args:
            log_term: a number, or an array whose elements are summed.

        >>> import pmle
        >>> @pmle.story({"centre": pmle.real()})
        ... def least_squares(p, row):
        ...     row.add(-((row["y"] - p["centre"]) ** 2))
        >>> print(pmle.fit(least_squares, {"y": [1.0, 2.0, 6.0]}).params["centre"].round(6))
        3.0
        """
        self._listener.add(jnp.sum(jnp.asarray(log_term, float)))

    @property
    def first(self) -> Array:
        """Whether this row is the first of its sequence, for use in `jnp.where`."""
        return self._listener.memory.first()

    def previous(self, name: str, first: PyTree) -> Any:
        """Read a value from the row before this one in its sequence.

        Args:
            name: a carry, a draw, a covariate or a finite latent, which then is a hidden Markov
                chain. The story may set it further down.
            first: the value in a sequence's first row. It may depend on `p` and on the row. For
                text it is a label, or else a number, which gives codes as `code` does.

        Returns:
            The value that `name` had in the row before, or `first`.

        >>> import pmle
        >>> @pmle.story({"phi": pmle.real()})
        ... def ar1(p, row):
        ...     row.draw("y", pmle.dist.Normal(p["phi"] * row.previous("y", 0.0), 1.0))
        >>> ar1.predict({"phi": 0.5}, "y", {"y": [4.0, 6.0, 1.0]}).round(6)
        array([0., 2., 3.])
        """
        return self._listener.memory.previous(_checked_name(name), first)

    def carry(self, name: str, value: PyTree) -> None:
        """Leave a value for the next row of the sequence, which reads it with `previous`.

        Args:
            name: the name by which it is read.
            value: a number or an array, or a tuple or dict of them, of one shape in all the rows.

        >>> import pmle
        >>> @pmle.story({"rate": pmle.unit_interval()})
        ... def smoothing(p, row):
        ...     level = row.previous("level", 0.0)
        ...     y = row.draw("y", pmle.dist.Normal(level, 1.0))
        ...     row.carry("level", level + p["rate"] * (y - level))
        >>> smoothing.predict({"rate": 0.5}, "y", {"y": [4.0, 6.0, 1.0]}).round(6)
        array([0., 2., 4.])
        """
        self._listener.memory.carry(_checked_name(name), value)

    def _declare(self, declared: Declared) -> Array | Text:
        name = _checked_name(declared.name)
        if isinstance(declared.family, Process):
            raise ModelError(
                f"{declared.family.structure.kind} is the prior of a latent that lies along a "
                f"column: write row.latent({name!r}, ..., along=column)"
            )
        if isinstance(declared.family, type) or not hasattr(declared.family, "log_prob"):
            raise ModelError(f"{name!r} must be drawn from a distribution, not {declared.family!r}")
        self._listener.declare(declared)
        return self[name]


def _checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise ModelError(f"a variable's name must be text, not {name!r}")
    return name
