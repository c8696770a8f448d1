"""What an interval is asked for: some of the parameters, or a function of them."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from pmle.errors import ModelError, listing, suggestion
from pmle.fitting.edges import off_edges
from pmle.fitting.estimates import Root
from pmle.fitting.estimation import Estimation
from pmle.inference.axis_labels import Axes, result_axes
from pmle.inference.derived import Derivable, Derived
from pmle.inference.robust import Covariance
from pmle.models.formula.aliasing import estimable
from pmle.models.tracing import graph
from pmle.models.tracing.checks import tracing
from pmle.models.tracing.operators import careful_operators
from pmle.models.tracing.traced import Memo, Traced, trace
from pmle.numerics.arrays import EitherArray, Params, PyTree
from pmle.numerics.compiling import jit
from pmle.numerics.graphs import callbacks
from pmle.params.layout import Layout, given_leaves, leaves
from pmle.params.modules import restored
from pmle.params.trees import is_number_list, map_named
from pmle.verdict.findings import STATUSES

Of = str | Callable[[Params], PyTree] | Derivable | None
"""The option `of`: a parameter's name, a JAX function of them, a prediction, or None for all."""
Null = ArrayLike | Params | None
"""The option `null`: one number, numbers shaped like the quantity, or some of them by name."""

_NO_SLOPE = 1e-6
"""A delta-method error below this share of the change over two standard errors says nothing."""
_ROUNDING = 1e-12
"""A quantity that changes by less than this share of its value is constant."""
_UNMOVED = 1e-6
"""In standard errors. A quantity that moves less than this along a flat ridge is determined."""
_STEP = 2e-3
_STEPS = (_STEP, 1e-4), (0.02, 1e-3), (0.2, 1e-2)
"""Slopes that JAX cannot give are central differences over the first of these steps, in standard
errors, whose shares agree to its tolerance. If none does, the function is too noisy to have any."""
_STEP_SHARES = 1.0, 0.77, 0.59
_FEW_ROWS = 500
"""Up to this many rows are evaluated one by one, which is quicker than compiling a batch."""
_MOST_COMPILED = 128
"""How many of the most recently used functions of quantities keep their compiled code."""

_compiled = Memo(_MOST_COMPILED)


def compiled(function: Callable[..., Array], traced: Traced) -> Callable[..., Array]:
    """`function(traced, ...)` as a compiled program, which all equal graphs share."""
    program = _compiled.get((function, traced.structure), lambda: jit(function))
    return functools.partial(program, traced)


def _flattened(traced: Traced, values: EitherArray) -> Array:
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(traced(values))])


def _for_rows(traced: Traced, rows: Array) -> Array:
    return jax.vmap(functools.partial(_flattened, traced))(rows)


def _jacobian(traced: Traced, values: Array) -> Array:
    outputs = sum(graph.array_type(atom).size for atom in traced.structure.jaxpr.outvars)
    forward = outputs >= len(values) and traced.differentiability().forward
    return (jax.jacfwd if forward else jax.jacrev)(functools.partial(_flattened, traced))(values)


def _from_numpy(of: Callable[[Params], PyTree], estimates: Params) -> Callable[[Params], PyTree]:
    """A NumPy function of the parameters, as one that JAX can trace."""

    def arrays(params: Params) -> PyTree:
        return map_named(lambda _, leaf: np.asarray(leaf, float), of(params))

    with tracing(f"the quantity {getattr(of, '__name__', '<lambda>')}"):
        like = arrays(restored(estimates))
    return functools.update_wrapper(functools.partial(callbacks.on_host, arrays, like), of)


def _labels(layout: Layout, function: Callable[[Params], PyTree]) -> list[Axes]:
    """The axes of each result of a function of the parameters, if those have any labels."""
    axes = {
        name: tuple(None if isinstance(axis, range) else tuple(axis) for axis in block.labels)
        for name, block in layout.blocks.items()
    }
    if not any(map(any, axes.values())):
        return []
    params = layout.tree(np.zeros(layout.count))
    names = jax.tree.leaves(map_named(lambda name, _: name, params))
    return result_axes(trace(function, params).structure.jaxpr, [axes[name] for name in names])


class Quantity:
    """The option `of` as a flat vector."""

    names: list[str]
    low: np.ndarray
    high: np.ndarray
    places: PyTree
    """Shaped like what was asked for, with each entry's position in the flat vector."""
    effects_spread: Root | None = None
    known: np.ndarray | np.bool_ = np.False_
    null: float | None = None
    notes: tuple[str, ...] = ()

    def __init__(self, estimation: Estimation, of: Of) -> None:
        self.estimation, self.layout = estimation, estimation.layout
        self.function: Traced | None = None
        """The user's function, traced on the flat scalars; None if `of` names some of those."""
        if isinstance(of, Derivable):
            self._adopt(of.derived(estimation))
        elif callable(of):
            try:
                self._derive(of)
            except ModelError:
                if not estimation.model.is_numeric:
                    raise
                self._derive(_from_numpy(of, estimation.params))
        else:
            self._select(of)
        if self.layout.latent.any():
            self._refuse_latents()

    def _refuse_latents(self) -> None:
        """Raise if it is a latent, or reads one whose error is not in the spread."""
        latent, in_curve = self.layout.latent, self.layout.in_curve
        unknown = latent if self.function is None else latent & ~in_curve
        if unknown.any() and (reads := self.depends_on(unknown)).any():
            raise ModelError(
                f"{listing(itertools.compress(self.names, reads), 3)} cannot be estimated here, as "
                "a latent is integrated out and is no parameter: use fit.effects"
            )

    def _select(self, name: str | None) -> None:
        layout = self.layout
        chosen: PyTree = layout.shown(np.arange(layout.count))
        if name is not None:
            if not isinstance(name, str):
                raise ModelError(
                    f"of must be a parameter's name, a function of p, or None, not {name!r}"
                )
            is_branch = name in chosen and name not in layout.blocks
            chosen = chosen[name] if is_branch else layout.locate(name, "of")
        self.index = np.concatenate([np.zeros(0, int), *map(np.ravel, leaves(chosen).values())])
        self.names = [layout.names[i] for i in self.index]
        self.low, self.high = layout.low[self.index], layout.high[self.index]
        position = np.zeros(layout.count, int)
        position[self.index] = np.arange(len(self.index))
        self.places = map_named(lambda _, scalars: position[scalars], chosen)

    def _derive(self, of: Callable[[Params], PyTree], *, labelled: bool = True) -> None:
        def derived(params: Params) -> PyTree:
            with careful_operators():
                result = of(restored(params))
            return map_named(
                lambda _, leaf: jnp.asarray(leaf, float), result, is_leaf=is_number_list
            )

        layout, called = self.layout, getattr(of, "__name__", "<lambda>")
        with tracing(f"the quantity {called}"):
            self.function = trace(lambda flat: derived(layout.tree(flat)), np.zeros(layout.count))
            structure = self.function.structure
            results = list(map(graph.array_type, structure.jaxpr.outvars))
            has_axes = labelled and any(result.shape for result in results)
            labels = iter(_labels(layout, derived) if has_axes else ())
        self.names = []

        def place(name: str, leaf: jax.core.ShapedArray) -> np.ndarray:
            stem, first = name or ("value" if called == "<lambda>" else called), len(self.names)
            axes = itertools.zip_longest(next(labels, ()), leaf.shape)
            self.names += [
                f"{stem}[{','.join(map(str, at))}]" if at else stem
                for at in itertools.product(*(axis or range(length) for axis, length in axes))
            ]
            return np.arange(first, len(self.names)).reshape(leaf.shape)

        self.places = map_named(place, jax.tree.unflatten(structure.results, results))
        self.index = np.arange(len(self.names))
        self.low, self.high = np.full(len(self.names), -np.inf), np.full(len(self.names), np.inf)

    def _adopt(self, derived: Derived) -> None:
        self._derive(derived.function, labelled=False)
        if self.layout.aliased.any():
            sizes = np.abs(self.slopes)
            if derived.sums is not None:
                sizes = sizes + np.abs(Quantity(self.estimation, derived.sums).slopes)
            self.aliased = self._inestimable(sizes)
        if self.aliased.any():
            # Such a value says only which of the aliased coefficients was held at 0.
            lost = self.aliased.reshape(self.places.shape)
            self._derive(lambda p: jnp.where(lost, np.nan, derived.function(p)), labelled=False)
        self.names, self.null, self.notes = derived.names, derived.null, derived.notes
        self.low[:], self.high[:] = derived.low, derived.high
        self.effects_spread, self.known = derived.effects_spread, derived.known

    def require_no_effects(self, what: str) -> None:
        """Refuse a quantity that is not a function of the parameters alone."""
        if self.effects_spread is not None:
            raise ModelError(
                f"{what} leaves out the uncertainty of the latents that this prediction reads, "
                "which are a named group's effects or those of a time or a place: use pmle.wald"
            )

    def flat(self, values: EitherArray) -> EitherArray:
        """The quantity, from the flat vector of all scalars."""
        if self.function is None:
            return values[..., self.index]
        return _flattened(self.function, values)

    def at(self, values: np.ndarray) -> np.ndarray:
        """The quantity for each row of flat scalars."""
        if self.function is None:
            return values[..., self.index]
        if not 0 < len(values) <= _FEW_ROWS:
            return np.array(compiled(_for_rows, self.function)(values))
        return np.array(list(map(compiled(_flattened, self.function), values)))

    @functools.cached_property
    def value(self) -> np.ndarray:
        """The quantity at the estimates."""
        return self.at(self.estimation.values[None])[0]

    @functools.cached_property
    def neighbours(self) -> tuple[np.ndarray, np.ndarray]:
        """Coordinates two standard errors away along each axis, and the quantity's change there."""
        z, moves = self.estimation.verdict.z, 2 * np.nan_to_num(self.estimation.root()).T
        points = np.vstack([z, z + moves, z - moves])
        with np.errstate(invalid="ignore", over="ignore"):
            values = self.at(self.layout.values(points))
            return points, np.nan_to_num(values - values[0], nan=0.0, posinf=0.0, neginf=0.0)

    def lacks_slope(self, errors: np.ndarray) -> np.ndarray:
        """Which entries vary with the parameters, but are on a step or at a turning point."""
        if self.function is None:
            return np.zeros(len(errors), bool)
        change = np.abs(self.neighbours[1]).max(axis=0)
        return (errors < _NO_SLOPE * change) & (change > _ROUNDING * np.abs(self.value))

    @functools.cached_property
    def slopes(self) -> np.ndarray:
        """A function's derivatives in all the flat scalars, fixed ones too."""
        return self.slopes_at(self.estimation.values)

    def slopes_at(self, values: np.ndarray) -> np.ndarray:
        """The same at other values. Differences serve if JAX has no mode that is affordable."""
        assert self.function is not None
        modes, layout = self.function.differentiability(), self.layout
        if modes.forward or (modes.order and len(self.index) <= 2 * len(values)):
            return np.asarray(compiled(_jacobian, self.function)(values))
        errors = np.linalg.norm(self.estimation.curvature_spread, axis=1)
        scales = np.where(errors > 0, errors, _STEP * (np.abs(values) + (values == 0)))
        room = np.minimum(values - layout.low, layout.high - values)
        scales = np.where(room > 0, np.minimum(scales, room), scales)
        slopes = np.full((len(self.index), len(values)), np.nan)
        unknown = np.ones(len(slopes), bool)
        for step, tolerance in _STEPS:
            trial, *others = (self._differences(values, k * step * scales) for k in _STEP_SHARES)
            gaps = np.nansum(np.abs(others - trial) * scales, axis=2).max(axis=0)
            agrees = unknown & (gaps <= tolerance * np.nansum(np.abs(trial) * scales, axis=1))
            slopes[agrees], unknown = trial[agrees], unknown & ~agrees
            if not unknown.any():
                break
        return slopes

    def _differences(self, values: np.ndarray, steps: np.ndarray) -> np.ndarray:
        ahead, behind = values + np.diag(steps), values - np.diag(steps)
        with np.errstate(invalid="ignore"):
            return (self.at(ahead) - self.at(behind)).T / (ahead - behind).diagonal()

    def depends_on(self, scalars: np.ndarray) -> np.ndarray:
        """Which entries move with any of the marked scalars."""
        if self.function is None:
            return scalars[self.index]
        return (self.slopes[:, scalars] != 0).any(axis=1)

    @functools.cached_property
    def aliased(self) -> np.ndarray:
        """Which entries the design cannot estimate.

        A prediction must be the same whichever columns are held at 0. Any other function may read
        the coefficients that are left as the summary shows them.
        """
        if not self.layout.aliased.any():
            return np.zeros(len(self.index), bool)
        found = self.depends_on(self.layout.aliased)
        return found if self.function is None else found & self._inestimable(np.abs(self.slopes))

    def _inestimable(self, sizes: np.ndarray) -> np.ndarray:
        """Which entries change along a null direction, by more than rounding of slopes so large."""
        blocks, found = self.layout.blocks, np.zeros(len(self.index), bool)
        for design in (one for one in self.estimation.model.designs.values() if one.dependencies):
            null_space, width = (
                np.zeros((self.layout.count, len(design.dependencies))),
                len(design.labels),
            )
            null_space[blocks[design.coef].scalars] = design.null_space[:width]
            if (cutpoints := design.linear.cutpoints) is not None:
                # They stand for an intercept, and raising that is the same as lowering them all.
                null_space[blocks[cutpoints].scalars] = -design.null_space[width]
            moved = null_space.any(axis=1)
            found |= ~estimable(self.slopes[:, moved], null_space[moved], sizes[:, moved])
        return found

    @functools.cached_property
    def curvature_root(self) -> np.ndarray:
        """The entries' rows of `curvature_spread`, by the delta method; NaN if they have none."""
        estimation, layout = self.estimation, self.layout
        root = self._along(estimation.curvature_spread)
        if self.function is not None and (others := estimation.verdict.equivalents):
            # Along a flat ridge the parameters have no errors, but a function that stays put has.
            named = estimation.verdict.named(layout, *set(STATUSES) - {"unidentified"})
            on_ridge = self._along(estimation.spread_without(named))
            moves = np.abs(self.at(layout.values(np.array(others))) - self.value).max(axis=0)
            slack = _UNMOVED * np.linalg.norm(on_ridge, axis=1) + _ROUNDING * np.abs(self.value)
            root = np.where((moves <= slack)[:, None], on_ridge, root)
        if self.function is not None:  # A slope that is only rounding error would seem precise.
            root[np.linalg.norm(root, axis=1) < np.spacing(np.abs(self.value))] = 0.0
            if (still := ~root.any(axis=1)).any():
                root[still & self._moves_off_bounds()] = np.nan
        root[self.aliased | np.isnan(self.value)] = np.nan
        return root

    def _moves_off_bounds(self) -> np.ndarray:
        """Which entries change as estimates leave their bounds. A square does, with no slope."""
        verdict, layout = self.estimation.verdict, self.layout
        on_bounds = verdict.named(layout, "boundary")
        if not on_bounds.any():
            return np.zeros(len(self.index), bool)
        inside = off_edges(layout, verdict.z, on_bounds, limit=1.0)
        moved = self.at(layout.values(inside)[None])[0]
        return ~np.isclose(moved, self.value, rtol=_ROUNDING, atol=0.0)

    def _along(self, spread: np.ndarray) -> np.ndarray:
        if self.function is None:
            return spread[self.index]
        lost = np.isnan(spread).any(axis=1)
        uncertain = self.layout.free | self.layout.latent
        used = uncertain & ~lost
        with np.errstate(invalid="ignore"):
            root = self.slopes[:, used] @ spread[used]
        root[self.depends_on(uncertain & lost & ~self.known)] = np.nan
        return root

    def roots(self, covariance: Covariance | None = None) -> list[Root]:
        """The parts of the entries' covariance: the parameters', and any random effects' own."""
        covariance = covariance or Covariance(self.estimation.sandwich_factor())
        of_effects = [] if self.effects_spread is None else [self.effects_spread]
        return [covariance.root(self.curvature_root), *of_effects]

    def errors(self, covariance: Covariance | None = None) -> np.ndarray:
        """Standard errors under this covariance, or else the fit's own."""
        return np.sqrt(sum((root**2).sum(axis=1) for root in self.roots(covariance)))

    def dense_effects_spread(self) -> np.ndarray:
        """`effects_spread` without its columns of zeros. Without effects it has no columns."""
        if (spread := self.effects_spread) is None:
            return np.zeros((len(self.index), 0))
        spread = spread[:, np.flatnonzero(abs(spread).sum(axis=0))]
        return spread if isinstance(spread, np.ndarray) else spread.toarray()

    def nulls(self, null: Null) -> np.ndarray:
        """The option `null` for each entry, and NaN for those that have none."""
        nulls = np.full(len(self.index), np.nan if self.null is None else self.null, float)
        if self.function is None:
            nulls[self.estimation.coefficients[self.index]] = 0.0
        places = leaves(self.places)
        if isinstance(null, Mapping):
            known = {name: np.array(k) for k, name in enumerate(self.names)} | places
            for name, value in given_leaves(null).items():
                if name not in known:
                    hint = suggestion(name, known)
                    raise ModelError(f"null names {name!r}, which is not asked for. {hint}")
                nulls[known[name]] = _numbers(value, known[name].shape)
        elif null is not None:
            where = np.arange(len(nulls)) if len(places) != 1 else next(iter(places.values()))
            nulls[where] = _numbers(null, where.shape)
        return nulls

    def is_edge(self, nulls: np.ndarray) -> np.ndarray:
        """Which of these nulls are on the edge of their entry's range, or beyond it."""
        return (nulls <= self.low) | (nulls >= self.high)


def _numbers(null: object, shape: tuple[int, ...]) -> np.ndarray:
    with contextlib.suppress(TypeError, ValueError):
        if not np.isinf(numbers := np.broadcast_to(np.asarray(null, float), shape)).any():
            return numbers
    wanted = f"one finite number, or finite numbers of shape {shape}" if shape else "a number"
    raise ModelError(f"null must be {wanted}, not {null!r}")
