"""Walk over nested parameters in their order, giving each leaf a dotted name."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from pmle.numerics.arrays import PyTree


def has_base(node: object, package: str, name: str) -> bool:
    """Whether it is an instance of another library's class, which need not be installed."""
    return any(
        base.__name__ == name and base.__module__.partition(".")[0] == package
        for base in type(node).__mro__
    )


def is_module(node: object) -> bool:
    """Whether it is a module of Equinox or of Flax NNX."""
    return has_base(node, "equinox", "Module") or has_base(node, "flax", "Pytree")


def is_nnx_variable(node: object) -> bool:
    """Whether it is the box in which Flax NNX holds one array."""
    return has_base(node, "flax", "Variable")


def is_dict(node: object) -> bool:
    """Whether it is a mapping that a plain dict can stand for."""
    return type(node) is dict or (isinstance(node, Mapping) and not is_module(node))


def is_number_list(value: object) -> bool:
    """Whether this is a (nested) list of plain numbers, as opposed to a list of parameters."""
    return (
        (type(value) is list or type(value) is tuple)
        and len(value) > 0
        and all(isinstance(item, int | float) or is_number_list(item) for item in value)
    )


def map_named(
    function: Callable[[str, Any], object],
    tree: PyTree,
    name: str = "",
    *,
    is_leaf: Callable[[object], bool] = lambda _: False,
) -> PyTree:
    """Apply `function(dotted name, leaf)` over nested parameters, keeping their order."""

    def inside(key: object, child: PyTree) -> PyTree:
        return map_named(function, child, f"{name}.{key}" if name else str(key), is_leaf=is_leaf)

    if is_dict(tree):
        return {key: inside(key, value) for key, value in tree.items()}
    if is_leaf(tree) or jax.tree_util.all_leaves([tree]):
        return function(name, tree)
    return jax.tree_util.tree_map_with_path(
        lambda path, child: inside(jax.tree_util.keystr(path, simple=True), child),
        tree,
        is_leaf=lambda child: child is not tree,
    )
