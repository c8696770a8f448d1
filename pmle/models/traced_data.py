"""Join a model to arrays that JAX may be tracing, for `pmle.maximize`.

The model is traced on stand-ins, and the actual arrays then take their place. What `bind` checks on
the host becomes a traced flag here, and rows are neither folded nor cut into chunks.
"""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pmle.data.column import Column
from pmle.data.dataset import Dataset
from pmle.data.stand_in import StandIn, with_stand_ins
from pmle.errors import EmptyError, ModelError, listing
from pmle.models.definition import Definition
from pmle.models.formula import learning
from pmle.models.log_joint.definition import LogJoint
from pmle.models.pieces import padded_size
from pmle.models.problem import Part
from pmle.models.program import Program
from pmle.models.story.bound.binding import require_columns, require_independent_rows
from pmle.models.story.definition import StoryDefinition
from pmle.models.story.integral.sparse import integral_of
from pmle.models.story.integral.units import PackedUnits
from pmle.models.story.packed.chunking import take
from pmle.models.story.packed.inputs import RowInputs, row_count
from pmle.models.story.packed.packing import PackedRows
from pmle.models.story.sequence import lanes
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import FIRST, column_of, key
from pmle.models.tracing import overflow
from pmle.numerics.arrays import PyTree

Kind = TypeVar("Kind", bound=Definition)


class TracedProblem(NamedTuple):
    """A model that has learnt all it needs from data, its program, and all its rows as one part."""

    model: Definition
    program: Program
    part: Part
    checks: list[Array]
    """Each is false if the values are such that `bind` would have refused them."""

    @property
    def is_traceable(self) -> bool:
        """Whether its loss is wholly JAX code."""
        return self.program.traceable and not self.model.smooths


def bind_traced(model: Definition, arrays: object, fitted: Definition | None) -> TracedProblem:
    """Join the model to the arrays. `fitted` lends what it has learnt, if it is the same model."""
    if model.is_numeric:
        raise ModelError(f'maximize traces the model, and {model.name} has derivatives="numeric"')
    learnt = model
    if fitted and fitted.function is model.function and fitted.declarations is model.declarations:
        learnt = fitted
    data = with_stand_ins(arrays, learnt.fitted_columns if isinstance(learnt, LogJoint) else ())
    model = model.replace(levels=learnt.levels, unordered=learnt.unordered, designs=learnt.designs)
    model = model.for_new_fit()
    if isinstance(model, LogJoint):
        return _bind_log_joint(model, data)
    assert isinstance(model, StoryDefinition) and isinstance(learnt, StoryDefinition)
    # Only a fit's story knows the forms of its columns, and has chosen its quadrature points.
    return _bind_story(model, data, learnt.points if learnt.forms else None)


def _overflow_checks(program: Program, columns: Iterable[Column]) -> list[Array]:
    """The tests that any traced whole numbers are as small as the model's trace assumed."""
    if overflow.whole_inputs(program.graphs.function.structure.jaxpr) is None:
        return []
    return [column.is_in_range() for column in columns if isinstance(column, StandIn)]


def _learnt(model: Kind, data: Dataset) -> Kind:
    """The model whose formulas have learnt what they can. No traced column is found aliased."""
    model, rows = model.with_axes(data), learning.Rows.of(data)
    designs = dict(model.designs)
    for name, design in designs.items():
        traced = [c for c in map(data.__getitem__, design.columns) if isinstance(c, StandIn)]
        if traced and (bases := learning.unlearnt_bases(design)):
            traced[0].refuse(f"{bases[0]} learns from it", "; or give a fit of this model as init=")
        designs[name] = dataclasses.replace(design, learnt=True) if traced else design
    if not any(design.learnt for design in designs.values()):
        return model.learnt_from(rows)
    return model.replace(
        designs={name: d if d.learnt else learning.learn(d, rows) for name, d in designs.items()}
    )


def _bind_log_joint(model: LogJoint, data: Dataset) -> TracedProblem:
    with jax.core.eval_context():
        data = model.conformed(data)
        program = _learnt(model, data)._program(data)
        arrays: PyTree = [program.model.array(data[read.column], read) for read in program.inputs]
    checks = _overflow_checks(program, (data[read.column] for read in program.inputs))
    for k, read in enumerate(program.inputs):
        if isinstance(column := data[read.column], StandIn):
            arrays[k] = column.actual
            if read.part == "code":
                arrays[k] = column.actual_codes(program.model.levels[read.column])
                checks.append((arrays[k] >= 0).all())
    if program.index_sources:
        checks += [((index >= 0) & (index < size)).all() for index, size in program.indices(arrays)]
    return TracedProblem(program.model, program, Part(arrays, None), checks)


def _bind_story(model: StoryDefinition, data: Dataset, points: int | None) -> TracedProblem:
    with jax.core.eval_context():
        trace, data = model.read(data)
        require_columns(trace, data)
        if trace.model.needs_rows:
            trace = _learnt(trace.model, data).trace(data)
        _require_known_structure(trace, data)
        if model.expected_rows is not None:
            require_independent_rows(trace)
        if not (count := row_count(data, trace.present)):
            raise EmptyError("the data are empty")
        rows = PackedRows(RowInputs(trace, data, count), check=False)
        if rows.inputs.plan.links:
            _require_safe_carries(rows)
    cells, checks = _actual_cells(rows.inputs)
    checks += _overflow_checks(rows.program, (data[name] for name in trace.present))
    part = Part({cell: take(array, np.arange(count)) for cell, array in cells.items()}, None)
    if rows.program.index_sources:
        checks.append(rows.program.piece_in_range(part._replace(weights=np.ones(count))))
    program: Program = rows.program
    if rows.inputs.plan.integrated:
        program, part = _integrated(PackedUnits(rows), cells, points)
    elif rows.inputs.plan.links:
        everything = count * padded_size(count)
        ((_, part),) = lanes.pack(cells, None, rows.inputs.sequences, 1, chunk_size=everything)
    return TracedProblem(trace.model, program, part, checks)


def _require_known_structure(trace: StoryTrace, data: Dataset) -> None:
    """Raise for a traced column that says how the rows hang together."""
    needs = dict.fromkeys(trace.model.sequencing.columns, "the rows' sequences must be known")
    for name, variable in trace.variables.items():
        for read in (*variable.group_columns, *trace.parents[name]) if variable.shared else ():
            for part in trace.model.groupings.get(read, [read]):
                needs[part] = f"the groups that share {name!r} must be known"
    for name, need in needs.items():
        if name in data and isinstance(column := data[name], StandIn):
            column.refuse(need)


def _require_safe_carries(rows: PackedRows) -> None:
    """Raise if an index comes from a carry that finite variables do not keep within bounds."""
    trace = rows.trace
    finite = {name for name, variable in trace.variables.items() if variable.outcomes is not None}
    for carry in rows.indexing_carries():
        if others := set(trace.parents[carry]) - finite - {FIRST}:
            raise ModelError(
                f"maximize cannot check that an index from {carry} is in range, since it depends "
                f"on {listing(sorted(others))}: give the index a column of its own, or use pmle.fit"
            )


def _actual_cells(inputs: RowInputs) -> tuple[PyTree, list[Array]]:
    """The rows' cells with the actual values in them, and the tests that those must pass."""
    trace, data = inputs.trace, inputs.data
    cells: PyTree = dict(inputs.arrays)
    checks = []
    for cell in cells:
        name, variable = column_of(cell), trace.variables.get(column_of(cell))
        is_upper = cell == key(name, "upper")
        source = variable.upper if variable and is_upper else name
        holds_values = is_upper or cell in (key(name, "value"), key(name, "code"))
        if not (holds_values and source in data and isinstance(column := data[source], StandIn)):
            continue
        values = jnp.asarray(column.actual)
        if variable and variable.upper:  # NaN is the open end of an interval.
            values = jnp.where(jnp.isnan(values), jnp.inf if is_upper else -jnp.inf, values)
        elif cell == key(name, "code") or (variable and variable.levelled):
            values = column.actual_codes(trace.model.levels[name])
            checks.append((values >= 0).all())
        else:
            checks.append(~jnp.isnan(values).any())
        if variable and variable.outcomes and not variable.censored:
            # A value that a sequence is conditioned on has no term in which it could be impossible.
            checks.append(
                jnp.all((values >= variable.outcomes[0]) & (values <= variable.outcomes[-1]))
            )
        cells[cell] = values.astype(cells[cell].dtype)
    for name in (name for name, variable in trace.variables.items() if variable.upper):
        checks.append(jnp.all(cells[key(name, "value")] <= cells[key(name, "upper")]))
    return cells, checks


def _integrated(units: PackedUnits, cells: PyTree, points: int | None) -> tuple[Program, Part]:
    """The program that integrates the latents out, and one chunk that holds all the units."""
    model, names = units.inputs.trace.model, listing(units.inputs.plan.integrated)
    asked = model.quadrature
    integral = integral_of(units, asked, for_reml=bool(model.smooths))
    if integral.choices and points is None:
        raise ModelError(
            f"maximize cannot find how many points the integral over {names} needs: give a fit of "
            "this model as init=, or give the model quadrature=, where 1 is Laplace's approximation"
        )
    (part,) = units.in_chunks(units.inputs.count).parts(cells, None)
    return integral.program(asked or (points if integral.choices and points else 1)), part
