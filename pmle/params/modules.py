"""Equinox and Flax NNX modules among the parameters. Neither library is imported.

A module's floating-point arrays are fitted, and its other leaves are left alone. Compiled code
takes only arrays, so within pmle those others are `Kept`. The user's code sees them `restored`.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from pmle.errors import ModelError
from pmle.numerics.arrays import PyTree
from pmle.params.declarations import Declaration
from pmle.params.trees import has_base, is_module, is_nnx_variable, map_named


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Kept:
    """A leaf that is no parameter. JAX sees it as part of the tree's structure."""

    value: object

    def _key(self) -> tuple[type, object]:
        """What is compared, so that equal modules share their compiled code."""
        is_plain = isinstance(self.value, int | float | str)
        return type(self.value), self.value if is_plain else id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kept) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


def _is_fitted(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic | jax.Array):
        return jnp.issubdtype(leaf.dtype, jnp.floating)
    return isinstance(leaf, Declaration)


def set_aside(tree: PyTree) -> PyTree:
    """The tree in which the leaves of modules that are not to be fitted are `Kept`."""
    names_of_variables: dict[int, str] = {}

    def of_part(name: str, part: PyTree) -> PyTree:
        if not is_nnx_variable(part):
            return jax.tree.map(lambda leaf: leaf if _is_fitted(leaf) else Kept(leaf), part)
        if not has_base(part, "flax", "Param"):  # such as a running mean or a random key
            return jax.tree.map(Kept, part)
        if (first := names_of_variables.setdefault(id(part), name)) != name:
            raise ModelError(
                f"{first} and {name} are one shared variable, which would be fitted as two: hold "
                "it in one place, or declare the state from nnx.split and call nnx.merge"
            )
        return part

    def of_node(name: str, node: PyTree) -> PyTree:
        if not (is_module(node) or is_nnx_variable(node)):
            return node
        return map_named(of_part, node, name, is_leaf=is_nnx_variable)

    return map_named(of_node, tree, is_leaf=lambda node: is_module(node) or is_nnx_variable(node))


def _is_kept(node: object) -> bool:
    return isinstance(node, Kept)


def restored(tree: PyTree) -> PyTree:
    """The tree with whole modules again, as the user's code needs them."""
    return map_named(lambda _, leaf: leaf.value if _is_kept(leaf) else leaf, tree, is_leaf=_is_kept)
