"""Catch the mistakes that JAX lets through in silence, and reword those that it does not."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from pmle.errors import DataError, ModelError, listing
from pmle.models.tracing import graph

_NUMERIC = (
    " To keep plain Python, NumPy or SciPy code as it is, write the model as "
    '@pmle.log_joint(params, derivatives="numeric").'
)
_SIGNS_OF_NUMPY = ("Tracer", "immutable", "setting an array element", "JAX array")
"""These appear in the other errors that come from treating a traced value as a NumPy array."""


@contextlib.contextmanager
def tracing(name: str, *, is_model: bool = False) -> Iterator[None]:
    """Turn what goes wrong while tracing the user's function into a `ModelError`."""
    other_way = _NUMERIC if is_model else ""
    try:
        yield
    except (DataError, ModelError):
        raise
    except jax.errors.TracerBoolConversionError as error:
        raise ModelError(
            f"{name} uses a Python `if`, `and`, `or`, `min` or `max` on a parameter or on data, "
            "whose values are not known when it is compiled. Use jnp.where(condition, a, b), "
            "& and |, jnp.minimum and jnp.maximum." + other_way
        ) from error
    except jax.errors.NonConcreteBooleanIndexError as error:
        raise ModelError(
            f"{name} selects with a boolean mask, x[mask], whose length cannot be compiled. "
            "Use jnp.where(mask, x, 0.0), or select the rows before fitting." + other_way
        ) from error
    except jax.errors.JAXTypeError as error:
        raise ModelError(
            f"{name} hands a parameter or data to Python, math, NumPy or SciPy, which cannot be "
            "compiled. Use jax.numpy; to index a constant table, wrap it in jnp.asarray."
            + other_way
        ) from error
    except KeyError as error:
        raise ModelError(f"{name} reads {error}, which is not among its parameters") from error
    except (TypeError, IndexError, ValueError, AttributeError) as error:
        hint = ""
        if any(sign in str(error) for sign in ("Text", "__jax_array__", "must have integer")):
            hint = " To use a column's levels as numbers or indices, read it with .code(name)."
        elif "string indexing" in str(error):
            hint = " A table within the data is one matrix: to name its columns, give dict(table)."
        elif "left_censored" in str(error):
            hint = " For left censoring, leave the cell missing and put the limit in upper=."
        elif any(sign in str(error) for sign in _SIGNS_OF_NUMPY):
            hint = other_way
        raise ModelError(f"{name} failed with {type(error).__name__}: {error}{hint}") from error


def reject_stray_axes(jaxpr: graph.Graph, tags: Sequence[graph.Tags], tall: set[str]) -> None:
    """Refuse a column of shape (n, 1) that is broadcast against a vector to give n * n values.

    `tall` names the columns that have that shape.
    """

    def visit(owner: Jaxpr, equation: JaxprEqn, read: Callable[[graph.Atom], graph.Tags]) -> None:
        atoms = [atom for atom in equation.invars if not isinstance(atom, Literal)]
        shapes = {graph.array_type(atom).shape: atom for atom in atoms}
        for shape, atom in shapes.items():
            crossed = len(shape) == 2 and shape[0] > shape[1] == 1 and shape[::-1] in shapes
            if crossed and read(atom) & tall and equation.primitive.name != "dot_general":
                maker = graph.makers(owner).get(shapes[shape[::-1]])
                if maker is not None and maker.primitive.name == "broadcast_in_dim":
                    raise DataError(
                        f"column {listing(map(repr, sorted(read(atom) & tall)))} has shape {shape} "
                        f"and meets a vector of shape ({shape[0]},), which would pair every row "
                        "with every other. Flatten it with .ravel()."
                    )

    if tall:
        graph.propagate(jaxpr, tags, visit)


def index_error(index: int, length: int, sources: graph.Tags, row: int | None) -> DataError:
    """The error for an index outside 0..length-1."""
    # In a sequence, an index may also come from "row.first" and from the row before.
    names = sorted(map(str, sources - {"row.first"} or sources))
    columns = [name for name in names if not name.startswith("row.")]
    coding = f", or index with .code({columns[0]!r})" if columns else ""
    place = "" if row is None else f" in row {row}"
    return DataError(
        f"index {index}{place}, from {listing(map(repr, names))}, is out of range for an axis of "
        f"length {length}. Indices run from 0 to {length - 1}: subtract 1 from a 1-based "
        f"index{coding}."
    )


def check_indices(
    sites: Sequence[graph.Site], sources: Sequence[graph.Tags], rows: Sequence[int] | None = None
) -> None:
    """Raise for the first index that JAX would clamp or wrap. `rows` numbers the first axis."""
    for site, tags in zip(sites, sources, strict=True):
        index, length = np.broadcast_arrays(*site)
        for cell in map(tuple, np.argwhere((index < 0) | (index >= length))[:1]):
            row = None if not cell else cell[0] if rows is None else rows[cell[0]]
            raise index_error(index[cell], length[cell], tags, row)
