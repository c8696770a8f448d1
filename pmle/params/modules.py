"""Equinox and Flax NNX modules among the parameters. Neither library is imported.

A module's floating-point arrays are fitted, and its other leaves are left alone. Compiled code
takes only arrays, so within pmle those others are `Kept`. The user's code sees them `restored`.

A module that holds nothing but numbers is a record of parameters, so its Python numbers are fitted
too, as those of any other pytree are. Programs written for 0.1 rely on that.
"""

import dataclasses
import re
from collections.abc import Iterable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from pmle.errors import ModelError
from pmle.numerics.arrays import Params, PyTree
from pmle.params.declarations import Declaration, declare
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


def _holds_only_numbers(module: PyTree) -> bool:
    return all(
        _is_fitted(leaf) or type(leaf) in (int, float) or _is_whole_array(leaf)
        for leaf in jax.tree.leaves(module)
    )


def _is_whole_array(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray | jax.Array) and jnp.issubdtype(leaf.dtype, jnp.integer)


def _settings_kept(tree: PyTree, *, is_typed_int: bool = False) -> PyTree:
    """A record of numbers in which whole arrays, and the ints of fields so typed, are `Kept`."""
    if jax.tree_util.all_leaves([tree]):
        return Kept(tree) if _is_whole_array(tree) or (is_typed_int and type(tree) is int) else tree
    fields = dataclasses.fields(tree) if dataclasses.is_dataclass(tree) else ()
    typed = {field.name: bool(re.search(r"\bint\b", str(field.type))) for field in fields}
    return jax.tree_util.tree_map_with_path(
        lambda path, child: _settings_kept(
            child, is_typed_int=typed.get(jax.tree_util.keystr(path, simple=True), is_typed_int)
        ),
        tree,
        is_leaf=lambda child: child is not tree,
    )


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
        if has_base(node, "equinox", "Module") and _holds_only_numbers(node):
            return _settings_kept(node)
        return map_named(of_part, node, name, is_leaf=is_nnx_variable)

    return map_named(of_node, tree, is_leaf=lambda node: is_module(node) or is_nnx_variable(node))


def _is_kept(node: object) -> bool:
    return isinstance(node, Kept)


def restored(tree: PyTree) -> PyTree:
    """The tree with whole modules again, as the user's code needs them."""
    return map_named(lambda _, leaf: leaf.value if _is_kept(leaf) else leaf, tree, is_leaf=_is_kept)


def is_any_kept(declarations: Params, names: Iterable[str]) -> bool:
    """Whether any of these names is that of a leaf, or a list of leaves, that is left alone."""
    kept: dict[str, bool] = {}
    map_named(
        lambda name, leaf: kept.update({name: _is_kept(leaf)}), declarations, is_leaf=_is_kept
    )
    return any(kept.get(name, kept.get(f"{name}.0")) for name in names)


def with_every_leaf(declarations: Params) -> Params:
    """The declarations as 0.1 made them, which fitted the leaves that are now left alone."""
    return declare(restored(declarations))
