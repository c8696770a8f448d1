"""What lies behind a `Fit`: its point, its covariance, and the way back to its rows."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pmle.data.binding import Binding
from pmle.errors import DataError
from pmle.fitting import sandwich
from pmle.fitting.edges import just_inside
from pmle.fitting.evaluate.conditional import Conditional, pooled_df
from pmle.fitting.evaluate.integrated import integrated_scalars
from pmle.fitting.evaluate.objective import ModelObjective
from pmle.models.bind import bind
from pmle.models.definition import Definition
from pmle.models.hosts import Hosts
from pmle.models.problem import Problem
from pmle.models.story.integral.effects import Effects
from pmle.numerics.arrays import Params
from pmle.numerics.settings import pmle_settings
from pmle.params.layout import Layout
from pmle.verdict import large
from pmle.verdict.findings import STATUSES, Verdict

_SAME_OBJECTIVE, _SAME_SHARE = 1e-5, 1e-10
"""In nats, and as a share. Rows whose objective is within their sum of the fit's are the fit's."""
_NOISE_MARGIN = 30.0
"""So are rows whose objective is within this many times its noise."""


def frozen(array: np.ndarray) -> np.ndarray:
    """The array, made read-only."""
    array.flags.writeable = False
    return array


class Saved(NamedTuple):
    """Where a fit was loaded from, and what it needs to be saved again."""

    path: str
    probe: dict[str, Any]
    weighted: bool
    """Whether it had an array of weights, which a file does not keep."""


@dataclass
class Computed:
    """Results that need the rows. Each is None until it is first asked for, or read from a file."""

    effects: Effects | None = None
    root: np.ndarray | None = None
    sandwich_factor: np.ndarray | None = None
    conditional: Conditional | None = None
    """Only after REML or with smooths, when it is computed with the fit."""


@dataclass(eq=False)
class Estimation:
    """The part of a fit that inference works with. All that derives from it is computed once."""

    model: Definition
    data: object
    binding: Binding
    verdict: Verdict
    computed: Computed
    notes: tuple[str, ...] = ()
    """Lines of the summary that say how latents were taken out, if any are shared or continuous."""
    has_effects: bool = False
    start_note: str = ""
    """For the summary: why only one start was made, or what the starts had in common."""
    saved: Saved | None = None
    solved: Problem | None = None
    """The problem as it was solved. A file or a pickle does not keep it."""
    group_counts: dict[str, int] = field(default_factory=dict)
    """How many groups there were, for each column whose groups share a latent."""
    n_obs: float = math.inf
    """The number of observations, which limits the degrees of freedom beside smooths."""

    def __getstate__(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__} | {"solved": None}

    @property
    def source(self) -> str:
        """What a message calls this fit."""
        return "this fit" if self.saved is None else self.saved.path

    def joined(self) -> Problem:
        """The model joined to its data. After loading or unpickling they are joined and checked."""
        if self.solved is not None:
            return self.solved
        if self.saved is not None and (self.data is None or self.saved.weighted):
            raise DataError(
                f"{self.source} holds no training rows, which this needs: give them to pmle.load, "
                "with any weights in the column that the fit named. Arrays of weights are not kept."
            )
        with pmle_settings():
            try:
                problem = bind(
                    self.model.starting_from(self.params), self.data, self.binding, Hosts()
                )
            except DataError as error:
                raise DataError(f"these are not the data of {self.source}: {error}") from error
        self._require_same_objective(problem)
        self.solved = problem
        return problem

    def problem(self) -> Problem:
        """The same for work on the rows, which are refused if they have been edited since."""
        problem = self.joined()
        # Neither files nor a function that is called from Python can be frozen as they were.
        if (problem.rows.streamed and not problem.hosts.several) or problem.model.is_numeric:
            self._require_same_objective(problem)
        if problem.checksums is not None:
            problem.checksums.require_unchanged()
        return problem

    def _require_same_objective(self, problem: Problem) -> None:
        with pmle_settings():
            objective, z, expected = ModelObjective(problem), self.verdict.z, self.verdict.value
            gap = abs((value := objective.value(z)) - expected) - _SAME_SHARE * abs(expected)
            differs = gap > _SAME_OBJECTIVE and gap > _NOISE_MARGIN * objective.noise(z)
        if differs and self.verdict.status != "unbounded":
            raise DataError(
                f"these are not the data of {self.source}: they give the objective {-value:.6f} "
                f"at its estimates, not {-expected:.6f}. If they are, the model has changed."
            )

    @functools.cached_property
    def layout(self) -> Layout:
        """The model's parameters."""
        return self.model.layout()

    @functools.cached_property
    def values(self) -> np.ndarray:
        """The estimate of each scalar."""
        return frozen(self.layout.values(self.verdict.z))

    @property
    def params(self) -> Params:
        """The estimates as the model's function takes them, with any latents among them."""
        return self.layout.tree(self.values)

    @functools.cached_property
    def flagged(self) -> np.ndarray:
        """Which scalars a status finding names."""
        return self.verdict.named(self.layout, *STATUSES)

    @functools.cached_property
    def integrated(self) -> np.ndarray:
        """Which scalars REML integrated out."""
        return frozen(integrated_scalars(self.layout, self.binding.reml))

    @functools.cached_property
    def coefficients(self) -> np.ndarray:
        """Which scalars are the coefficients of a formula, whose null is 0."""
        chosen = np.zeros(self.layout.count, bool)
        for design in self.model.designs.values():
            if design.labels:
                chosen[self.layout.blocks[design.coef].scalars] = True
        return frozen(chosen)

    @functools.cached_property
    def inner_point(self) -> np.ndarray:
        """The coordinates, with those on an edge brought back to where they have a slope."""
        at_edge = self.verdict.named(self.layout, "boundary", "diverged")
        return frozen(just_inside(ModelObjective(self.problem()), self.verdict.z, at_edge))

    def effects(self, *, slopes: bool = False) -> Effects | None:
        """The posterior of any shared latents given the training rows, with `slopes` if asked."""
        known = self.computed.effects
        lacking = known is None or (slopes and known.slopes is None and not known.has_classes)
        if self.has_effects and lacking:
            with pmle_settings():
                problem = self.problem()
                assert problem.rows.integral is not None
                self.computed.effects = problem.rows.integral.effects(
                    problem.params(self.verdict.z), slopes=slopes
                )
        return self.computed.effects

    def root(self) -> np.ndarray:
        """Columns whose outer product is the inverse Hessian in the free coordinates."""
        if self.verdict.root is not None:
            return self.verdict.root
        if self.computed.root is None:
            if self.saved is not None and self.data is None:
                raise DataError(
                    f"{self.source} holds no standard errors, since a large model computes them on "
                    "demand: read fit.stderr before saving, or give the training data to pmle.load"
                )
            held = self.verdict.named(self.layout, "boundary", "diverged")[self.layout.scalar_of]
            with pmle_settings():
                objective = ModelObjective(self.problem())
                self.computed.root = large.covariance_root(objective, self.verdict.z, held)
        return self.computed.root

    def error_root(self) -> np.ndarray:
        """The same, but REML's integrated coordinates have their errors given the others."""
        if (conditional := self.computed.conditional) is None:
            return self.root()
        return conditional.joined(self.root(), self.integrated[self.layout.scalar_of])

    def df(self, rows: np.ndarray) -> np.ndarray:
        """The degrees of freedom of quantities that have these rows of `curvature_spread`."""
        if (conditional := self.computed.conditional) is None:
            return np.full(len(rows), np.inf)
        return self._within_residual_df(conditional.df(rows))

    def joint_df(self, rows: np.ndarray) -> float:
        """The denominator df of one test of independent quantities that have these rows."""
        if (conditional := self.computed.conditional) is None:
            return math.inf
        return float(self._within_residual_df(np.array(pooled_df(conditional.df(rows)))))

    def _within_residual_df(self, df: np.ndarray) -> np.ndarray:
        """Satterthwaite's rule takes smooths' sds as known, so it can exceed the residual df."""
        if not self.model.smooths or self.verdict.status == "failed":
            return df
        edf = self.integrated.sum() + len(self.curves_root) - np.sum(self.curves_root**2)
        return np.where(np.isinf(df), df, np.minimum(df, max(self.n_obs - edf, 1.0)))

    def sandwich_factor(self) -> np.ndarray | None:
        """Under sampling weights, what turns `curvature_spread` into the sandwich's."""
        needed = self.binding.sampling and self.verdict.status != "failed"
        if needed and self.computed.sandwich_factor is None:
            with pmle_settings():
                found = sandwich.sandwich_factor(self.problem(), self.verdict.z, self.root())
            self.computed.sandwich_factor = found[0]
        return self.computed.sandwich_factor

    def spread_without(self, lost: np.ndarray) -> np.ndarray:
        """`error_root` on the scale of the parameters, with NaN for the scalars that are `lost`."""
        layout, root = self.layout, self.error_root()
        # The column of zeros is there to hold the NaNs, in case there is no other.
        columns = np.hstack([np.nan_to_num(root), np.zeros((len(root), 1))])
        spread = layout.derivatives(self.verdict.z, columns)
        spread[lost] = spread[layout.scalar_of[np.isnan(root).any(axis=1)]] = np.nan
        if self.model.smooths and self.verdict.status != "failed":
            spread[layout.in_curve] = self.curves_root
        for smooth in self.model.smooths:
            # A curve is its sd times these scalars, and its error is taken given that sd.
            curve, sd = (layout.blocks[name].scalars for name in (smooth.latent, smooth.parameter))
            if self.values[sd] > 0:
                spread[curve] -= self.values[curve, None] * np.nan_to_num(
                    spread[sd] / self.values[sd]
                )
        return spread

    @functools.cached_property
    def curves_root(self) -> np.ndarray:
        """The rows of the spread for the smooths' curves, in units of their sds and given those."""
        assert self.computed.conditional is not None
        return np.pad(self.computed.conditional.curves_root(self.root()), [(0, 0), (0, 1)])

    @functools.cached_property
    def curvature_spread(self) -> np.ndarray:
        """Columns whose outer product is the inverse Hessian, on the scale of the parameters."""
        return self.spread_without(self.flagged)

    @functools.cached_property
    def spread(self) -> np.ndarray:
        """Columns whose outer product is the covariance of the estimates."""
        spread, scores = self.curvature_spread, self.sandwich_factor()
        return spread if scores is None else spread @ scores

    @functools.cached_property
    def errors(self) -> np.ndarray:
        """The standard error of each scalar."""
        return frozen(np.where(self.layout.aliased, np.nan, np.linalg.norm(self.spread, axis=1)))
