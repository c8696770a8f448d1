"""The posterior of a latent in each group of a fit, as a table."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import diags_array, eye_array

from pmle.data.dataset import Dataset
from pmle.data.labels import lookup_key, positions
from pmle.errors import ModelError, suggestion
from pmle.fitting.estimates import Estimates, Root, fields_of
from pmle.fitting.estimation import Estimation
from pmle.fitting.report import wald_ends
from pmle.latents.groups import counted, firsts
from pmle.models.definition import Labels
from pmle.models.story.definition import StoryDefinition
from pmle.models.story.packed.times import labels_at
from pmle.models.story.queries.means import Mean
from pmle.models.story.queries.predicted import posterior_root
from pmle.models.story.queries.query import Query
from pmle.models.story.recording import SUMMARIES
from pmle.models.story.sequence import history
from pmle.models.story.sequence.links import Context
from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import Variable, grouping_of, grouping_of_series
from pmle.params.layout import Block

_LEVEL = 0.95
_MOST_CORRELATED = 5000
"""Beyond this many effects of a sparse design, a root of their covariance is too large to keep."""


class _Entries(NamedTuple):
    names: list[str]
    places: np.ndarray
    value: np.ndarray


def effects(estimation: Estimation, model: StoryDefinition, name: str) -> Estimates:
    """The mean and sd of a continuous latent in each group, given the rows and the estimates."""
    outline = model.trace(Dataset({}), SUMMARIES)
    variable = _latent(outline, name)
    labels, data = _one_row_each(estimation, outline, variable)
    if variable.per in model.levels:
        listed = positions(model.levels[variable.per])
        order = np.argsort([listed.get(lookup_key(x), len(listed)) for x in labels], kind="stable")
        labels, data = tuple(labels[k] for k in order), data.take(data.names, order)
    trace, params = model.trace(data, SUMMARIES), estimation.layout.tree(estimation.values)
    known = estimation.effects()
    if trace.sequencing and variable.shared:
        context = Context.apart(len(labels))
        query = Query(trace, params, data, len(labels), known, wanted=[name], context=context)
    else:
        query = history.ask(trace, params, data, len(labels), known, wanted=[name])
    target = Mean.of(trace, name)
    mean, variance = target.with_variance(query)
    sd, (low, high) = np.sqrt(variance).ravel(), (end.ravel() for end in target.ranges(query))
    notes, roots = ["The parameters are taken as known."], []
    is_long = known is not None and bool(known.precisions) and mean.size > _MOST_CORRELATED
    if is_long or (root := posterior_root(query, target)) is None:
        notes.append("`cov` leaves out the correlations.")
    else:
        # The correlations are the normal approximation's, but the sds may be more exact.
        norms = np.sqrt((root**2).sum(axis=1))
        roots.append(diags_array(sd / np.where(norms > 0, norms, 1.0)) @ root)

    each = " and ".join(variable.group_columns) or "row"
    elements = _element_labels(model, variable)
    names = [f"{name}[{','.join(map(str, (label, *at)))}]" for label in labels for at in elements]
    entries = _Entries(names, np.arange(mean.size).reshape(mean.shape), mean.ravel())
    return Estimates(
        **fields_of(entries, sd, wald_ends(entries.value, sd, low, high, _LEVEL)),
        level=_LEVEL,
        method=f"Means and sds of {name} in each {each}, given the data",
        notes=notes,
        _roots=roots,
    )


def latent_array(estimation: Estimation, name: str) -> Estimates:
    """The mode and sd of a log-joint's latent, given the data and the estimates."""
    if name not in (names := estimation.model.latents) or (known := estimation.effects()) is None:
        hint = suggestion(name, names) if names else "Declare one with pmle.latent."
        raise ModelError(f"{estimation.model.name} has no latent {name!r}. {hint}")
    (places,), (covariance,) = known.places[name], known.covariances()
    sd = np.sqrt(covariance.among(places[:, None]).ravel())
    notes, roots = ["The parameters are taken as known."], []
    if covariance.size > _MOST_CORRELATED:
        notes.append("`cov` leaves out the correlations.")
    else:
        roots.append(covariance.times_root(eye_array(covariance.size, format="csr")[places]))
    block, title = estimation.layout.blocks[name], f"Modes and sds of {name}, given the data"
    return table(block, known.means[0, places], sd, roots, title, notes)


def table(
    block: Block,
    values: np.ndarray,
    errors: np.ndarray,
    roots: list[Root],
    title: str,
    notes: list[str],
) -> Estimates:
    """The flat values of a `Latent` declaration, with their errors."""
    far = np.full(len(values), np.inf)
    entries = _Entries(block.names(), np.arange(len(values)).reshape(block.shape), values)
    return Estimates(
        **fields_of(entries, errors, wald_ends(values, errors, -far, far, _LEVEL)),
        level=_LEVEL,
        method=title,
        notes=notes,
        _roots=roots,
    )


def _latent(trace: StoryTrace, name: str) -> Variable:
    latents = {v.name: v for v in trace.variables.values() if v.role == "latent"}
    if not isinstance(name, str) or name not in latents:
        raise ModelError(f"the story has no latent {name!r}. {suggestion(name, latents)}")
    if latents[name].discrete:
        raise ModelError(f"{name!r} is finite: fit.posterior gives its probabilities")
    return latents[name]


def _one_row_each(
    estimation: Estimation, trace: StoryTrace, variable: Variable
) -> tuple[Labels, Dataset]:
    """The groups' labels, and a row of each. The training rows are read only if that is needed."""
    known = estimation.effects()
    if known is not None and variable.shared:
        if variable.name not in known.integrated:
            raise ModelError(f"nothing that is seen depends on {variable.name!r}")
        if variable.along:
            return _one_row_a_node(estimation, variable, trace.parents[variable.name])
        if not (trace.parents[variable.name] or known.has_classes):
            labels = known.labels[grouping_of(variable)]
            return labels, Dataset({str(variable.per): list(labels)})
    source = estimation.problem().rows
    source.require_in_memory()
    columns = source.columns()
    if not variable.per:
        origin = columns[0].origin
        labels = tuple(range(columns[0].values.shape[0]) if origin is None else origin.tolist())
        return labels, source.data
    groups = source.data[variable.per].groups()
    rows = firsts(np.unique(groups, return_inverse=True)[1])
    labels = tuple(source.data[variable.per].levels[k] for k in groups[rows])
    return labels, source.data.take([column.name for column in columns], rows)


def _one_row_a_node(
    estimation: Estimation, variable: Variable, parents: list[str]
) -> tuple[Labels, Dataset]:
    """The same for each element of a latent along a column."""
    known = estimation.effects()
    assert known is not None
    series, times = known.nodes[variable.name].T
    table: dict[str, object] = {}
    assert isinstance(estimation.model, StoryDefinition)
    columns = [labels_at(variable, times, estimation.model)]
    if variable.per:
        groups = known.labels[grouping_of_series(variable)]
        columns.insert(0, [groups[k] for k in series.astype(int)])
    if parents:
        source = estimation.problem().rows
        source.require_in_memory()
        first = firsts(counted(source.data[variable.per])) if variable.per else np.zeros(1, int)
        table = {name: source.data[name].take(first[series.astype(int)]) for name in parents}
    table |= dict(zip(variable.group_columns, columns, strict=True))
    labels = tuple(",".join(map(str, each)) for each in zip(*columns, strict=True))
    return labels, Dataset(table)


def _element_labels(model: StoryDefinition, variable: Variable) -> list[tuple[object, ...]]:
    """The index of each element of a latent. A formula's are named after their columns."""
    for effect in (effect for design in model.designs.values() for effect in design.effects):
        if effect.latent == variable.name and variable.shape:
            return [(label,) for label in effect.labels]
    return list(np.ndindex(variable.shape))
