"""All of a model's parameters laid end to end: as flat named scalars, and as free coordinates."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmle.errors import ModelError, listing, suggestion
from pmle.params.declarations import Declaration, map_named
from pmle.params.transforms import TRANSFORMS, Transform, link


@dataclass(frozen=True)
class Block:
    """One declaration, with its axes resolved and its place among the scalars."""

    name: str
    declaration: Declaration
    labels: tuple[Sequence[Any], ...]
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
        """Its map from coordinates if no entry is fixed."""
        return self.transform(np.full(math.prod(self.shape), np.nan))

    def transform(self, fixed: np.ndarray) -> Transform:
        """Its map from coordinates, given which entries are fixed."""
        return TRANSFORMS[self.declaration.kind](self.declaration, self.shape, fixed)


def leaves(tree: Any) -> dict[str, Any]:
    """The leaves of nested parameters by dotted name, in order."""
    found: dict[str, Any] = {}
    map_named(found.__setitem__, tree)
    return found


class Layout:
    """Converts between named values, the flat vector of all scalars, and the free coordinates z."""

    def __init__(
        self,
        declarations: Any,
        labels: Callable[[str], Sequence[Any]],
        fixed: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        self.declarations = declarations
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
        self.transforms = [block.transform(given[block.scalars]) for block in self.blocks.values()]
        ends = np.cumsum([0, *(len(transform.owners) for transform in self.transforms)])
        self.spans = [slice(int(a), int(b)) for a, b in itertools.pairwise(ends)]
        self.size = int(ends[-1])

        def joined(parts: Any, dtype: type = float) -> np.ndarray:
            return np.concatenate([np.zeros(0, dtype), *parts])

        self.low = joined(transform.low for transform in self.transforms)
        self.high = joined(transform.high for transform in self.transforms)
        self.fixed = joined(transform.fixed for transform in self.transforms)
        self.free = np.isnan(self.fixed)
        self.curved = joined((transform.curved for transform in self.transforms), bool)
        self.owners = joined((t.owners + b.scalars.start for b, t, _ in self.parts()), int)
        inits = {name: block.declaration.init for name, block in self.blocks.items()}
        self._declared = self.assign({k: v for k, v in inits.items() if v is not None}, "init")
        self._default = self._start(self._declared)

    def parts(self) -> Any:
        """Each block, with its transform and its slice of z."""
        return zip(self.blocks.values(), self.transforms, self.spans, strict=True)

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """The flat name of every scalar."""
        return tuple(name for block in self.blocks.values() for name in block.names())

    @functools.cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.names)}

    def locate(self, name: str, what: str) -> np.ndarray:
        """The positions of the scalars that a name means, in the shape of their value."""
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
        """These scalars in order, with those that equal them by a matrix's symmetry."""
        marked = np.isin(np.arange(self.count), list(scalars))
        for block in self.blocks.values():
            if block.declaration.kind in ("covariance", "correlation"):
                own = marked[block.scalars].reshape(block.shape)
                own |= own.mT.copy()
        return np.flatnonzero(marked).tolist()

    def assign(self, given: Mapping[str, Any], what: str) -> np.ndarray:
        """The flat vector that holds the given values, and NaN elsewhere."""
        if not isinstance(given, Mapping):
            raise ModelError(
                f"{what} must be a dict of parameter values, not {type(given).__name__}"
            )
        values = np.full(self.count, np.nan)

        def put(name: str, value: Any) -> None:
            nested = any(other.startswith(f"{name}.") for other in self.blocks)
            if isinstance(value, Mapping) or nested:
                for inner, leaf in leaves({name: value}).items():
                    place(inner, leaf)
            else:
                place(name, value)

        def place(name: str, value: Any) -> None:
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
            own, transform = values[block.scalars], block.unfixed
            if not transform.allows(own):
                raise ModelError(f"{what} gives {_shown(block, own)}, but it must {transform.rule}")

    def complete(self, params: Mapping[str, Any]) -> np.ndarray:
        """The flat vector of a full set of values. Fixed entries may be left out."""
        given = self.assign(params, "params")
        clash = ~self.free & (np.abs(given - self.fixed) > 1e-9 * np.abs(self.fixed))
        if clash.any():
            at = int(clash.argmax())
            raise ModelError(f"{self.names[at]} is fixed at {self.fixed[at]:g}, not {given[at]:g}")
        values = _override(given, self.fixed)
        if np.isnan(values).any():
            lacking = (self.names[i] for i in np.flatnonzero(np.isnan(values)))
            raise ModelError(f"params gives no value for {listing(lacking)}")
        self._check(values, "params")
        return values

    def start(self, init: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The first z, from flat start values and the declarations; and which of it was given."""
        return self._default if init is None else self._start(_override(self._declared, init))

    def _start(self, given: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self._check(given, "init")
        z = np.zeros(self.size)
        for block, transform, span in self.parts():
            own = given[block.scalars]
            unset = np.isnan(own)
            if unset[self.free[block.scalars]].all():
                continue
            if unset.any():
                partial = block.transform(own)
                own = partial.constrain(np.zeros(len(partial.owners)))
            with np.errstate(all="ignore"):
                z[span] = transform.unconstrain(own)
            if not np.isfinite(z[span]).all():
                raise ModelError(
                    f"init gives {_shown(block, own)}, which is on the edge of its range: start "
                    "strictly inside, hold it there with fix, or pass the earlier Fit itself"
                )
        return z, ~np.isnan(given[self.owners])

    def values(self, z: np.ndarray) -> np.ndarray:
        """All the scalars at z, which may have leading axes."""
        with np.errstate(all="ignore"):
            parts = [transform.constrain(z[..., span]) for _, transform, span in self.parts()]
        return np.concatenate([z[..., :0], *parts], axis=-1)

    def links(self, z: np.ndarray) -> np.ndarray:
        """All the scalars at z, each on its own unconstrained scale."""
        return link(self.values(z), self.low, self.high)

    def derivatives(self, z: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """How the scalars (rows) change along each direction (columns) of z."""
        size = np.abs(directions).max(axis=-2, keepdims=True, initial=1e-200)
        moved = z[..., None, :] + 1e-30j * (directions / size).swapaxes(-1, -2)
        return self.values(moved).imag.swapaxes(-1, -2) * 1e30 * size

    def to_edge(self, z: np.ndarray, side: np.ndarray) -> np.ndarray:
        """z with the scalars marked -1 or 1 moved onto their lower or upper bound."""
        moved = z.copy()
        for block, transform, span in self.parts():
            if side[block.scalars].any():
                moved[span] = transform.to_edge(z[span], side[block.scalars])
        return moved

    def from_edge(self, z: np.ndarray, limit: float) -> np.ndarray:
        """z with every log and logit brought within `limit` of 0, where it has a slope again."""
        moved = z.copy()
        for _, transform, span in self.parts():
            moved[span] = transform.from_edge(z[span], limit)
        return moved

    def tree(self, values: Any) -> Any:
        """Flat scalars, perhaps with leading axes, nested and shaped like the declarations."""

        def shaped(name: str, _: Declaration) -> Any:
            block = self.blocks[name]
            value = values[..., block.scalars].reshape(values.shape[:-1] + block.shape)
            return value[()] if isinstance(value, np.ndarray) else value

        return map_named(shaped, self.declarations)

    def constrain(self, z: Any) -> Any:
        """The named values at z, for use in JAX code."""
        values = {
            block.name: transform.constrain(z[span]).reshape(block.shape)
            for block, transform, span in self.parts()
        }
        return map_named(lambda name, _: values[name], self.declarations)


def _aligned(block: Block, value: Any) -> Any:
    """A pandas value in the order of the axes' labels, if it has those labels."""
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
