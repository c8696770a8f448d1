"""The layout of a model's parameters in flat vectors.

Parameters have three forms: the nested values that a model receives, a flat vector of all their
scalars (fixed ones included), and the vector z of free, unconstrained coordinates.

A `Latent` is among the scalars, but has no coordinates. It counts as fixed: at its mode once a fit
has found that, and until then at its start. The user's view of the parameters leaves it out.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pmle.errors import ModelError, listing, suggestion
from pmle.numerics.arrays import ArrayT, EitherArray, Params, PyTree, namespace
from pmle.params.declarations import CurveLatent, Declaration, Latent
from pmle.params.modules import set_aside
from pmle.params.transforms import TRANSFORMS, Transform, link
from pmle.params.trees import is_dict, is_number_list, map_named

# A value given for a fixed parameter may differ from it by this relative amount, for rounding.
_FIXED_TOLERANCE = 1e-9
# Complex-step differentiation subtracts nothing, so its step can be small enough to be exact.
_COMPLEX_STEP, _INVERSE_COMPLEX_STEP = 1e-30, 1e30
# A direction is divided by its largest entry. This floor avoids 0 / 0 for a direction of zeros.
_MIN_DIRECTION = 1e-200


@dataclass(frozen=True)
class Block:
    """One declaration, with its axes resolved and its place among the scalars."""

    name: str
    declaration: Declaration
    labels: tuple[Sequence[object], ...]
    scalars: slice

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of its value."""
        return tuple(map(len, self.labels))

    def names(self) -> list[str]:
        """The flat name of each entry."""
        if not self.labels:
            return [self.name]
        texts = [[str(label) for label in axis] for axis in self.labels]
        return [f"{self.name}[{','.join(index)}]" for index in itertools.product(*texts)]

    @functools.cached_property
    def unfixed(self) -> Transform:
        """The transform that the block would have if none of its entries were fixed."""
        return self.transform(np.full(math.prod(self.shape), np.nan))

    def transform(self, fixed: np.ndarray) -> Transform:
        """Build the block's transform, given its fixed values and NaN for each free entry."""
        return TRANSFORMS[self.declaration.kind](self.declaration, self.shape, fixed)


def leaves(tree: PyTree) -> dict[str, Any]:
    """Return the leaves of nested parameters by their dotted names, in order."""
    found: dict[str, Any] = {}
    map_named(found.__setitem__, tree)
    return found


def given_leaves(tree: PyTree) -> dict[str, Any]:
    """The same for values that a user gave, which may have modules, and lists for arrays."""
    found: dict[str, Any] = {}
    map_named(found.__setitem__, set_aside(tree), is_leaf=is_number_list)
    return found


class Layout:
    """Converts between named values, the flat vector of all scalars, and the free coordinates z.

    `count` is the number of scalars, and `size` is the length of z. `low`, `high`, `fixed` and
    `free` describe each scalar. `owners` and `curved` describe each coordinate, as in `Transform`.
    """

    def __init__(
        self,
        declarations: Params,
        labels: Callable[[str], Sequence[object]],
        fixed: Sequence[Mapping[str, object]] = (),
        aliased: Sequence[str] = (),
        modes: np.ndarray | None = None,
        *,
        free_curves: bool = False,
    ) -> None:
        self.declarations, self.modes = declarations, modes
        self._arguments = declarations, labels, fixed, aliased
        self.blocks: dict[str, Block] = {}
        self.count = 0
        for name, declaration in leaves(declarations).items():
            axes = tuple(labels(a) if isinstance(a, str) else range(a) for a in declaration.shape)
            end = self.count + math.prod(map(len, axes))
            self.blocks[name] = Block(name, declaration, axes, slice(self.count, end))
            self.count = end

        given = np.full(self.count, np.nan)
        for values in fixed:
            given = _override(given, self.assign(values, "fix"))
        self._check(given, "fix")
        self.aliased = np.zeros(self.count, bool)
        """Which scalars are held at 0 because the data cannot tell them from others."""
        for name in aliased:
            place = self._positions[name]
            self.aliased[place] = np.isnan(given[place])
        given[self.aliased] = 0.0
        inits = {name: block.declaration.init for name, block in self.blocks.items()}
        self._declared = self.assign({k: v for k, v in inits.items() if v is not None}, "init")
        self.latent, self.in_curve = np.zeros((2, self.count), bool)
        """Which scalars belong to a `Latent`, and which of those to a smooth's."""
        for block in self.blocks.values():
            self.in_curve[block.scalars] = isinstance(block.declaration, CurveLatent)
            self.latent[block.scalars] = isinstance(block.declaration, Latent)
            if self.latent[block.scalars].any() and not np.isnan(given[block.scalars]).all():
                raise ModelError(f"{block.name} is integrated out, so it cannot be fixed")
        given[self.latent] = np.nan_to_num(self._declared[self.latent]) if modes is None else modes
        given[self.in_curve & free_curves] = np.nan
        self.transforms = [block.transform(given[block.scalars]) for block in self.blocks.values()]
        ends = np.cumsum([0, *(len(transform.scalar_of) for transform in self.transforms)])
        self.spans = [slice(int(a), int(b)) for a, b in itertools.pairwise(ends)]
        self.size = int(ends[-1])

        def joined(parts: Iterable[np.ndarray], dtype: type = float) -> np.ndarray:
            return np.concatenate([np.zeros(0, dtype), *parts])

        self.low = joined(transform.low for transform in self.transforms)
        self.high = joined(transform.high for transform in self.transforms)
        self.fixed = joined(transform.fixed for transform in self.transforms)
        self.free = np.isnan(self.fixed)
        self.is_log_scale = joined((transform.is_log_scale for transform in self.transforms), bool)
        """Which coordinates of z are logs or logits."""
        self.scalar_of = joined((t.scalar_of + b.scalars.start for b, t, _ in self.parts()), int)
        """For each coordinate of z, the scalar that it mainly moves."""
        self._default = self._start(self._declared)

    def with_free_curves(self) -> "Layout":
        """The layout of the same scalars in which the smooths' curves have coordinates too."""
        return Layout(*self._arguments, free_curves=True)

    def shown(self, values: EitherArray) -> Params:
        """A `tree` without the latents. In a list, None keeps the place of each."""

        def pruned(tree: PyTree) -> PyTree:
            if not is_dict(tree):
                return tree
            return {key: pruned(inner) for key, inner in tree.items() if inner is not None}

        def blanked(name: str, declaration: Declaration) -> EitherArray | None:
            return None if isinstance(declaration, Latent) else self._shaped(values, name)

        return pruned(map_named(blanked, self.declarations))

    @functools.cached_property
    def shown_names(self) -> tuple[str, ...]:
        """The `names` without the latents'."""
        return tuple(itertools.compress(self.names, ~self.latent))

    def parts(self) -> Iterator[tuple[Block, Transform, slice]]:
        """Iterate over the blocks, each with its transform and its slice of z."""
        return zip(self.blocks.values(), self.transforms, self.spans, strict=True)

    def of_kind(self, kind: str) -> np.ndarray:
        """Return a mask of the coordinates of all the declarations of one kind."""
        marked = np.zeros(self.size, bool)
        for block, _, span in self.parts():
            marked[span] = block.declaration.kind == kind
        return marked

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """The flat name of every scalar."""
        return tuple(name for block in self.blocks.values() for name in block.names())

    @functools.cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.names)}

    def locate(self, name: str, what: str) -> np.ndarray:
        """Return the positions of a name's scalars, in the shape of its value.

        `what` is the argument in which the user gave the name, for the error message.
        """
        if name in self.blocks:
            block = self.blocks[name]
            return np.arange(block.scalars.start, block.scalars.stop).reshape(block.shape)
        for spelling in (name, name.replace(", ", ",")):
            if spelling in self._positions:
                return np.array(self._positions[spelling])
        stem = name.partition("[")[0]
        known = self.blocks[stem].names() if stem in self.blocks else self.blocks
        hint = (
            f"Its entries are {listing(known)}." if stem in self.blocks else suggestion(name, known)
        )
        raise ModelError(f"{what} names {name!r}, which is not a parameter. {hint}")

    def with_mirrors(self, scalars: Iterable[int]) -> list[int]:
        """Return these positions in order, with their mirror images in any symmetric matrix."""
        marked = np.isin(np.arange(self.count), list(scalars))
        for block in self.blocks.values():
            if block.declaration.kind in ("covariance", "correlation"):
                matrices = marked[block.scalars].reshape(block.shape)
                matrices |= matrices.mT.copy()
        return np.flatnonzero(marked).tolist()

    def assign(self, given: Mapping[str, object], what: str) -> np.ndarray:
        """Return a flat vector that holds the given values, and NaN elsewhere."""
        if not isinstance(given, Mapping):
            raise ModelError(
                f"{what} must be a dict of parameter values, not {type(given).__name__}"
            )
        values = np.full(self.count, np.nan)

        def put(name: str, value: object) -> None:
            nested = any(other.startswith(f"{name}.") for other in self.blocks)
            if nested and isinstance(value, list | tuple) and is_number_list(value):
                value = dict(enumerate(value))  # which are separate scalars, and not one array
            if isinstance(value, Mapping) or nested:
                for inner, leaf in given_leaves({name: value}).items():
                    (place if inner == name else put)(inner, leaf)
            else:
                place(name, value)

        def place(name: str, value: object) -> None:
            where = self.locate(name, what)
            if name in self.blocks:
                value = _aligned(self.blocks[name], value)
            try:
                values[where] = np.broadcast_to(np.asarray(value, float), where.shape)
            except (TypeError, ValueError):
                raise ModelError(
                    f"{what} for {name} must be numbers of shape {where.shape}, not {value!r}"
                ) from None
            if np.isnan(values[where]).any():
                raise ModelError(f"{what} for {name} is NaN")

        for name, value in given.items():
            put(str(name), value)
        return values

    def _check(self, values: np.ndarray, what: str) -> None:
        for block in self.blocks.values():
            entries, transform = values[block.scalars], block.unfixed
            if not transform.allows(entries):
                raise ModelError(
                    f"{what} gives {_shown(block, entries)}, but it must {transform.rule}"
                )

    def complete(self, params: Mapping[str, object]) -> np.ndarray:
        """Return the flat vector of a full set of values, in which fixed ones are optional."""
        given = self.assign(params, "params")
        clash = ~self.free & (np.abs(given - self.fixed) > _FIXED_TOLERANCE * np.abs(self.fixed))
        if (clash := clash & ~self.latent).any():
            at = int(clash.argmax())
            raise ModelError(f"{self.names[at]} is fixed at {self.fixed[at]:g}, not {given[at]:g}")
        held = np.where(self.in_curve & (self.modes is None), np.nan, self.fixed)
        values = np.where(self.latent, _override(held, given), _override(given, self.fixed))
        for block in self.blocks.values():
            if (self.in_curve & np.isnan(values))[block.scalars].any():
                raise ModelError(
                    f"{block.name} is known only once the model is fitted: use the fit's methods, "
                    "or those of fit.model"
                )
        if np.isnan(values).any():
            lacking = (self.names[i] for i in np.flatnonzero(np.isnan(values)))
            raise ModelError(f"params gives no value for {listing(lacking)}")
        self._check(values, "params")
        return values

    def start(self, init: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the starting z, and a mask of the coordinates whose start was given.

        The flat values in `init` take precedence over those in the declarations.
        """
        return self._default if init is None else self._start(_override(self._declared, init))

    def _start(self, given: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self._check(given, "init")
        z = np.zeros(self.size)
        for block, transform, span in self.parts():
            entries = given[block.scalars]
            unset = np.isnan(entries)
            if unset[self.free[block.scalars]].all():
                continue
            if unset.any():
                partial = block.transform(entries)
                entries = partial.constrain(np.zeros(len(partial.scalar_of)))
            with np.errstate(all="ignore"):
                z[span] = transform.unconstrain(entries)
            if not np.isfinite(z[span]).all():
                raise ModelError(
                    f"init gives {_shown(block, entries)}, which is on the edge of its range: "
                    "start strictly inside, hold it there with fix, or pass the earlier Fit itself"
                )
        return z, ~np.isnan(given[self.scalar_of])

    @functools.cached_property
    def _is_real_or_positive(self) -> bool:
        """Whether every scalar is its coordinate or the exp of that, which is quick to compute."""
        is_open = np.isin(self.low, (-np.inf, 0.0)) & (self.high == np.inf)
        return bool(self.size == self.count and self.of_kind("interval").all() and is_open.all())

    def values(self, z: ArrayT) -> ArrayT:
        """Return all the scalars at z, which may have leading axes."""
        with np.errstate(all="ignore"):
            if isinstance(z, np.ndarray) and self._is_real_or_positive:
                return np.where(self.is_log_scale, np.exp(z), z)
            parts: list[ArrayT] = [
                transform.constrain(z[..., span]) for _, transform, span in self.parts()
            ]
        return namespace(z).concatenate([z[..., :0], *parts], axis=-1)

    def log_jacobian(self, z: jax.Array) -> jax.Array:
        """Return what turns a log-density of the free scalars into one of z."""
        return jnp.array([each.log_jacobian(z[span]) for _, each, span in self.parts()]).sum()

    def links(self, z: np.ndarray) -> np.ndarray:
        """Return all the scalars at z, each on its own unconstrained scale."""
        return link(self.values(z), self.low, self.high)

    def derivatives(self, z: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Differentiate the scalars (rows) along each direction (columns), by a complex step."""
        size = np.abs(directions).max(axis=-2, keepdims=True, initial=_MIN_DIRECTION)
        moved = z[..., None, :] + 1j * _COMPLEX_STEP * (directions / size).swapaxes(-1, -2)
        return self.values(moved).imag.swapaxes(-1, -2) * _INVERSE_COMPLEX_STEP * size

    def to_edge(self, z: np.ndarray, side: np.ndarray) -> np.ndarray:
        """Move z so that the scalars marked -1 or 1 lie on their lower or upper bound."""
        moved = z.copy()
        for block, transform, span in self.parts():
            if side[block.scalars].any():
                moved[span] = transform.to_edge(z[span], side[block.scalars])
        return moved

    def from_edge(self, z: np.ndarray, limit: float) -> np.ndarray:
        """Bring every log and logit in z within `limit` of 0, where its gradient is not 0."""
        moved = z.copy()
        for _, transform, span in self.parts():
            moved[span] = transform.from_edge(z[span], limit)
        return moved

    def tree(self, values: EitherArray) -> Params:
        """Nest and shape flat scalars like the declarations, keeping any leading axes."""
        if self.is_unnested:
            return {name: self._shaped(values, name) for name in self.blocks}
        return map_named(lambda name, _: self._shaped(values, name), self.declarations)

    @functools.cached_property
    def is_unnested(self) -> bool:
        """Whether the parameters are a plain dict of arrays, which is quick to make."""
        return list(self.blocks) == list(self.declarations)

    def _shaped(self, values: EitherArray, name: str) -> EitherArray:
        block = self.blocks[name]
        if not block.labels and type(values) is np.ndarray and values.ndim == 1:
            return values[block.scalars.start]
        value = values[..., block.scalars].reshape(values.shape[:-1] + block.shape)
        return value[()] if isinstance(value, np.ndarray) else value

    def flat(self, params: Params) -> np.ndarray:
        """Return the scalars of named values. This is the inverse of `tree`."""
        values = leaves(params)
        return np.concatenate([np.zeros(0), *(np.ravel(values[name]) for name in self.blocks)])

    def constrain(self, z: ArrayT) -> Params:
        """Return the named values at z, for use in JAX code."""
        values = {
            block.name: transform.constrain(z[span]).reshape(block.shape)
            for block, transform, span in self.parts()
        }
        return map_named(lambda name, _: values[name], self.declarations)


def _aligned(block: Block, value: Any) -> Any:
    """Reorder a pandas value to match the block's labels, if it has the same labels."""
    if not hasattr(value, "iloc") or value.ndim != len(block.labels):
        return value
    for axis, (given, labels) in enumerate(zip(value.axes, block.labels, strict=True)):
        named = isinstance(block.declaration.shape[axis], str)
        if named and sorted(map(str, given)) == sorted(map(str, labels)):
            texts = list(map(str, given))
            value = value.take([texts.index(str(label)) for label in labels], axis=axis)
    return value


def _override(base: np.ndarray, new: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(new), base, new)


def _shown(block: Block, values: np.ndarray) -> str:
    pairs = zip(block.names(), values, strict=True)
    return listing(f"{name} = {value:g}" for name, value in pairs if not np.isnan(value))
