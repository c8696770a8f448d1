"""Run the whole search and verdict of many small problems, and batch their compiled calls.

A small problem's search spends most of its time on the fixed cost of a call into compiled code, and
on Newton steps in NumPy. Here each search is the one that `solve` makes alone, but it runs in
`lockstep` with others of its shape, as a *team*. One call then serves the whole team: it evaluates
the loss for some members, and takes runs of Newton steps for the others.

One program does both, so that the model is compiled only once.
"""

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.fitting.evaluate.losses import ModelLoss, Summands
from pmle.fitting.evaluate.objective import ModelObjective
from pmle.fitting.many import batch
from pmle.fitting.many.lockstep import Batched, Lockstep
from pmle.fitting.solve import ObjectiveOf
from pmle.models.problem import Parts, Problem
from pmle.models.program import Function, Program
from pmle.numerics.arrays import EitherArray, PyTree
from pmle.numerics.compiling import on_cpu
from pmle.optimize.driver import LONGEST_LOOP, take_steps
from pmle.optimize.objective import Derivatives
from pmle.optimize.steps import Frame, Newton, RidgePenalty
from pmle.optimize.trust_region import Region

Search = Callable[[int, ObjectiveOf], None]
"""Solves the problem that has this number, by handing the second argument to `solve`."""

_TEAM = 32
"""The most searches that run in lockstep. With so many, a call's fixed cost hardly matters."""
_FEWEST, _FEWEST_SLOW_TO_COMPILE = 8, 32
"""Fewer problems of one shape are searched one by one in less time than a team takes to compile."""
_MOST_CELLS = 20_000
"""A problem whose data hold more numbers than this gains little from sharing its calls."""
_MOST_WORK = 1e6
"""In operations. A team takes a Hessian at every evaluation, which must not cost more than this."""
_MOST_COORDINATES = 24
"""With more, a Newton step's own linear algebra outweighs the fixed cost of a call."""


class _Request(NamedTuple):
    """A run of Newton steps, or with no steps, the derivatives at the frame's origin."""

    member: EitherArray
    steps: EitherArray
    frame: Frame
    region: Region

    @staticmethod
    def blank(size: int) -> "_Request":
        vector, matrix = np.zeros(size), np.zeros((size, size))
        frame = Frame(vector, matrix, vector, RidgePenalty(matrix, vector))
        return _Request(np.zeros(()), np.zeros(()), frame, Newton.start(size))


class _Answer(NamedTuple):
    """The last derivatives that were taken, and the results of `take_steps`."""

    derivatives: Derivatives
    region: Region
    report: EitherArray

    @staticmethod
    def blank(size: int) -> "_Answer":
        derivatives = np.zeros(()), np.zeros(size), np.zeros((size, size))
        return _Answer(derivatives, Newton.start(size), np.zeros(2 + LONGEST_LOOP))


def _packed(tree: PyTree) -> np.ndarray:
    """A pytree's leaves end to end, since each array that is passed costs a transfer."""
    return np.concatenate(jax.tree.leaves(tree), axis=None)


def _unpacked(vector: EitherArray, like: PyTree) -> PyTree:
    """The pytree that was packed from the start of this vector, given another of its shape."""
    shaped, (leaves, structure), end = [], jax.tree.flatten(like), 0
    for leaf in leaves:
        start, end = end, end + leaf.size
        shaped.append(vector[start:end].reshape(leaf.shape))
    return jax.tree.unflatten(structure, shaped)


class _Evaluated(NamedTuple):
    """A `Loss` whose derivatives have already been taken where the next step will ask for them."""

    found: Derivatives

    def rounding(self) -> float:
        return 0.0

    def derivatives(self, z: EitherArray, basis: EitherArray | None = None) -> Derivatives:
        return self.found

    def as_function(self) -> Function:
        raise NotImplementedError


def _answer(loss: ModelLoss, stepper: Newton, request: _Request) -> _Answer:
    """Like `take_steps`, but it keeps the derivatives, and can stop as soon as it has them."""
    frame = request.frame

    def step(last: _Answer) -> _Answer:
        region, count = last.region, last.report[0].astype(int)
        found = loss.derivatives(frame.position(region.point + region.step), frame.basis)
        region, value, stop = jax.lax.cond(
            request.steps > 0,
            lambda: stepper.step(_Evaluated(found), region, frame),
            lambda: (region, region.value, True),
        )
        report = jnp.asarray(last.report).at[:2].set(jnp.array([count + 1, stop], float))
        return _Answer(found, region, report.at[2 + count].set(value))

    def goes_on(last: _Answer) -> Array:
        count, stopped = last.report[:2]
        return (count < jnp.maximum(request.steps, 1)) & (stopped == 0)

    start = _Answer.blank(len(frame.origin))._replace(region=request.region)
    return jax.lax.while_loop(goes_on, step, start)


def _answer_in_turn(program: Program, stepper: Newton, members: Parts, requests: Array) -> Array:
    """A packed answer to each packed request. The rows after the last request are negative.

    Unlike `vmap`, a loop does no work for those rows, or for a climb that has ended.
    """
    size = program.layout.size

    def add(k: Array, answers: Array) -> Array:
        request = _unpacked(requests[k], _Request.blank(size))
        parts = jax.tree.map(lambda array: array[request.member.astype(int)], members)
        answer = _answer(ModelLoss(program, Summands(parts)), stepper, request)
        return answers.at[k].set(jnp.concatenate(jax.tree.leaves(answer), axis=None))

    blank = jnp.zeros((len(requests), len(_packed(_Answer.blank(size)))))
    return jax.lax.fori_loop(0, (requests[:, 0] >= 0).sum(), add, blank)


class _Team:
    """Problems of one shape, whose searches run in lockstep."""

    def __init__(self, problems: list[Problem]) -> None:
        self.lockstep = Lockstep(len(problems))
        self._parts = jax.device_put(batch.stack([each.rows.parts for each in problems], _TEAM))
        self._calls: dict[Hashable, Batched] = {}

    def call_for(self, program: Program, stepper: Newton) -> Batched:
        """The one call for all the members that have this program, whose points may differ."""
        compiled = program.compiled_for_many(_answer_in_turn, stepper)

        def call(requests: list[np.ndarray]) -> np.ndarray:
            rows = np.full((_TEAM, len(requests[0])), -1.0)
            rows[: len(requests)] = requests
            return np.asarray(compiled(self._parts, rows))[: len(requests)]

        return self._calls.setdefault((program.shared, stepper), call)


class _Member(ModelObjective):
    """The loss of one problem of a team."""

    def __init__(self, team: _Team, number: int, problem: Problem) -> None:
        super().__init__(problem)
        self.on_host, self.prefers_differences, self._number = False, False, number
        self._call_for = functools.cache(functools.partial(team.call_for, problem.program))
        self._ask = functools.partial(team.lockstep.call, number)
        self._evaluation, self._axes = self._call_for(Newton()), np.eye(self.size)
        self._blank, self._like = _packed(_Request.blank(self.size)), _Answer.blank(self.size)
        self._blank[0] = number

    def compiled(self, function: Function, *static: Hashable) -> Function:
        if function is take_steps and isinstance(static[0], Newton):
            return functools.partial(self._take_steps, static[0])
        return super().compiled(function, *static)

    def _take_steps(
        self, stepper: Newton, region: Region, frame: Frame, most: np.ndarray
    ) -> tuple[Region, EitherArray]:
        request = _packed(_Request(np.array(self._number), most, frame, region))
        answer = _unpacked(self._ask(self._call_for(stepper), request), self._like)
        return answer.region, answer.report

    def at_each(
        self, points: np.ndarray, rows: np.ndarray, *, many: bool
    ) -> tuple[np.ndarray, ...]:
        return super().at_each(points, rows, many=True)

    def derivatives(
        self, z: EitherArray, basis: EitherArray | None = None
    ) -> tuple[np.ndarray, ...]:
        # A verdict asks for hundreds of these, so only the leading fields are packed and unpacked.
        size, request = len(z), self._blank.copy()
        request[2 : 2 + size] = z
        request[2 + size : 2 + size + size**2] = (self._axes if basis is None else basis).ravel()
        answer = self._ask(self._evaluation, request)
        if basis is None:
            return answer[0], answer[1 : 1 + size]
        return _unpacked(answer, self._like.derivatives)


def suits(problem: Problem) -> bool:
    """Whether a problem is small enough to be in a team, whose loop suits only a CPU."""
    objective, program = ModelObjective(problem), problem.program
    if not (
        on_cpu()
        and objective.traceable
        and objective.exact
        and 0 < objective.size <= _MOST_COORDINATES
    ):
        return False
    work = objective.cost * objective.size * program.effort
    return objective.cost <= _MOST_CELLS and work <= _MOST_WORK and not program.wide


def run(problems: Mapping[int, Problem], search: Search) -> None:
    """Call `search` with the number of each problem, in any order.

    Each must be one that `suits` accepts. Those that are alike form teams, if they are enough.
    """
    alike: dict[Hashable, list[int]] = {}
    for number, problem in problems.items():
        kind = problem.program.shared, problem.program.graphs, batch.shape_of(problem.rows.parts)
        alike.setdefault(kind, []).append(number)
    for numbers in alike.values():
        is_slow = problems[numbers[0]].program.slow_to_compile
        if len(numbers) < (_FEWEST_SLOW_TO_COMPILE if is_slow else _FEWEST):
            for number in numbers:
                search(number, ModelObjective)
            continue
        for some in np.array_split(numbers, math.ceil(len(numbers) / _TEAM)):
            _run_team({number: problems[number] for number in some.tolist()}, search)


def _run_team(problems: dict[int, Problem], search: Search) -> None:
    team, numbers = _Team(list(problems.values())), list(problems)
    team.lockstep.run(lambda k: search(numbers[k], functools.partial(_Member, team, k)))
