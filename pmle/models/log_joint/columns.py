"""The data as a log-joint sees them, and notes on the columns that it reads."""

from collections.abc import Callable, Hashable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import sparse

from pmle.data.column import Column
from pmle.data.dataset import BARE, Dataset
from pmle.data.nesting import Path, keys_within, name_at
from pmle.data.text import Text
from pmle.errors import ModelError
from pmle.models.formula.design import find_design
from pmle.models.tracing.overflow import Span, span_of
from pmle.models.tracing.reading import Input
from pmle.numerics.arrays import Params
from pmle.params.modules import restored

if TYPE_CHECKING:
    from pmle.models.log_joint.definition import LogJoint

Names = tuple[Hashable, ...]
ColumnArray = np.ndarray | jax.Array | sparse.BCOO


class DataView:
    """The data as a log_joint sees them, or the dict within them that `path` leads to."""

    def __init__(
        self,
        names: Names,
        read: Callable[[Hashable, bool], Any],
        linear: Callable[["DataView", str], jax.Array],
        path: Path = (),
        xp: ModuleType = jnp,
    ) -> None:
        self._names, self._read, self._linear, self._path = names, read, linear, path
        self._xp = xp

    def __getitem__(self, name: Hashable | list[Hashable]) -> Any:
        if isinstance(name, list):
            return self._xp.stack([self[one] for one in name], axis=-1)
        path = (*self._path, name)
        if name_at(path) not in self._names and keys_within(self._names, path):
            return DataView(self._names, self._read, self._linear, path, self._xp)
        return self._read(name_at(path), False)

    def code(self, name: Hashable) -> jax.Array:
        """The position of each of a column's values among its levels, for indexing."""
        return self._read(name_at((*self._path, name)), True)

    def linear(self, name: str) -> jax.Array:
        """The vector of a linear predictor that is declared with `pmle.linear`."""
        if self._path:
            raise ModelError(
                f"a formula reads the whole data, so call data.linear({name!r}), and name its "
                f"columns in full, as in `{name_at((*self._path, self.keys()[0]))}`"
            )
        return self._linear(self, name)

    def get(self, name: Hashable, default: object = None) -> Any:
        """A column, or `default` if the data lack it."""
        return self[name] if name in keys_within(self._names, self._path) else default

    def keys(self) -> Names:
        """The names of the columns, and of any dicts among them."""
        return keys_within(self._names, self._path)

    def values(self) -> list[Any]:
        """What each of the `keys` holds."""
        return [self[name] for name in self]

    def items(self) -> list[tuple[Hashable, Any]]:
        """The `keys`, each with what it holds."""
        return [(name, self[name]) for name in self]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.keys())

    def __len__(self) -> NoReturn:
        raise ModelError('len(data) could mean rows or columns: use len(data["a column"])')


class _Form(NamedTuple):
    """All that a trace depends on about one column."""

    shape: tuple[int, ...]
    dtype: np.dtype
    text: bool
    stored: int
    """How many entries it holds if it is sparse, and otherwise 0."""

    @staticmethod
    def of(column: Column) -> "_Form":
        values = column.values
        return _Form(values.shape, values.dtype, column.text, values.nnz if column.sparse else 0)


class ColumnsRead:
    """The columns that a log_joint read while it was traced, and in what way."""

    def __init__(self, model: "LogJoint", names: Names, bare: bool) -> None:
        self.model, self.names, self.bare = model, names, bare
        self.forms: dict[str, _Form] = {}
        self.texts: set[str] = set()
        self.coded: dict[str, None] = {}
        """The columns that were read as positions among their levels, in order."""
        self.likes: dict[Input, jax.ShapeDtypeStruct | sparse.BCOO] = {}
        """The shapes and types of the arrays, as the data have them."""
        self.mixes = self.wide = False

    def call(
        self, params: Params, array: Callable[[Input], ColumnArray], data: Dataset | None
    ) -> jax.Array:
        """The user's function, given the array for each thing that it reads."""

        def read(name: Any, coded: bool) -> ColumnArray | Text:
            values, model = array(Input(name, "code" if coded else "value")), self.model
            if coded or name not in self.texts:
                return values
            column = None if data is None else data[name]
            ordered = name not in model.unordered
            return Text(name, cast(jax.Array, values), model.levels[name], ordered, column)

        def linear(view: DataView, name: str) -> jax.Array:
            design = find_design(self.model.designs, name)
            value = design.value(params, design.traced_source(view.__getitem__, view.code, 1))
            return value if value.ndim else jnp.broadcast_to(value, self._row_count(data))

        view = read(BARE, False) if self.bare else DataView(self.names, read, linear)
        result = self.model.function(restored(params), view)
        if not isinstance(result, jax.Array | np.ndarray | int | float):
            hint = ": join them with jnp.concatenate" * isinstance(result, list | tuple | dict)
            raise ModelError(
                f"{self.model.name} must return log-density terms, not {type(result).__name__}"
                + hint
            )
        return jnp.asarray(result, float)

    def _row_count(self, data: Dataset | None) -> int:
        """The length of the first column that was read, or else of the data's first."""
        for name in cast(tuple[str, ...], self.names):
            if data is not None and not any(form.shape for form in self.forms.values()):
                self.forms[name] = _Form.of(data[name])
        return next((form.shape[0] for form in self.forms.values() if form.shape), 0)

    def note(self, wanted: Input, data: Dataset) -> None:
        """Take note of a column that the function reads."""
        name, column = wanted.column, data[wanted.column]
        if column.text:
            self.texts.add(name)
        if wanted.part == "code" or column.text:
            self.coded[name], self.model = None, self.model.with_levels(data, [name])
        self.forms[name], array = _Form.of(column), self.model.array(column, wanted)
        self.likes[wanted] = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), array
        )

    def span(self, data: Dataset, wanted: Input) -> Span | None:
        """The range of an input's values in these data."""
        if wanted.part == "code" or wanted.column in self.texts:
            return 0, len(self.model.levels[wanted.column])
        column = data[wanted.column]
        return None if column.sparse else span_of(column.values)

    def suits(self, model: "LogJoint", data: Dataset) -> bool:
        """Whether these data have the same columns, of the same shapes and levels."""
        if (data.names, data.bare) != (self.names, self.bare):
            return False
        if any(_Form.of(data[name]) != form for name, form in self.forms.items()):
            return False
        model = model.with_levels(data, self.coded)
        return model.coding(self.forms) == self.model.coding(self.forms)
