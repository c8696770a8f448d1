"""Simulate new rows like a fit's own, packed for the same program, for the parametric bootstrap."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from scipy.sparse import csr_array

from pmle.data.dataset import Dataset
from pmle.errors import DataError, ModelError
from pmle.models.program import Program
from pmle.models.row_count import draw_counts
from pmle.models.story.packed.inputs import RowInputs
from pmle.models.story.queries import sampling
from pmle.models.story.recording import SAMPLING
from pmle.models.story.variables import RowArray, key
from pmle.numerics.arrays import Params

if TYPE_CHECKING:
    from pmle.models.story.bound.sources import StoryRows

_SPARE_SDS = 6
"""Toys are padded to this many standard deviations above the expected count, to share a shape."""


def _with_values(
    arrays: dict[str, RowArray], draws: dict[str, np.ndarray], k: int
) -> dict[str, RowArray]:
    """Some rows' cells, with the values of replicate k of the results of `sampling.draw`."""
    arrays = dict(arrays)
    for name, values in draws.items():
        if (old := arrays.get(cell := key(name, "value"))) is not None:
            arrays[cell] = values[:, k] if isinstance(old, np.ndarray) else csr_array(values[:, k])
    return arrays


def simulator(source: "StoryRows", params: Params) -> Callable[[np.ndarray], list["StoryRows"]]:
    """A function from seeds to new data sets, with the covariates and missing cells of `source`."""
    trace, data, count = source.trace, source.data, source.rows.count
    for variable in trace.variables.values():
        if variable.censored:
            raise ModelError(
                f"{variable.name!r} is censored, and the story does not say how "
                "censoring comes about, so it cannot be simulated: use parametric=False"
            )
    if source.rows.program.is_extended:
        return functools.partial(_toys, source, params)
    if source.weights is not None:
        if trace.sequencing:
            raise DataError("to simulate weighted sequences, repeat them under new labels")
        if (source.weights % 1).any():
            raise DataError("simulating needs weights that are whole numbers of rows")
        repeated = np.repeat(np.arange(count), source.weights.astype(int))
        data, count = data.take(trace.present, repeated), len(repeated)
    inputs = RowInputs(trace, data, count)
    covariates = sampling.covariate_rows(trace.model.trace(data, SAMPLING), data, count)
    pack, trends = source.packer(inputs), source.trends(params)

    def replicate(draws: dict[str, np.ndarray], k: int) -> "StoryRows":
        arrays = _with_values(inputs.arrays, draws, k)
        table = functools.partial(sampling.with_draws, trace, data, draws, k)
        return dataclasses.replace(pack(arrays, None), simulated=table)

    def simulate(seeds: np.ndarray) -> list["StoryRows"]:
        draws = sampling.draw(covariates, params, seeds, trends)
        return [replicate(draws, k) for k in range(len(seeds))]

    return simulate


def _toys(source: "StoryRows", params: Params, seeds: np.ndarray) -> list["StoryRows"]:
    """Data sets with a Poisson number of rows, each of which copies a random row's covariates.

    It copies that row's missing cells too. All are padded to one length with weights of 0.
    """
    trace, inputs, rng = source.trace, source.rows.inputs, np.random.default_rng(seeds)
    expected = float(source.rows.program.compiled(Program.expected_rows)(params))
    counts, shares = draw_counts(expected, rng, len(seeds)), source.row_weights()
    if not inputs.count:
        inputs, shares = _made_up_row(source, params), np.ones(1)
    width = max(int(counts.max()), math.ceil(expected + _SPARE_SDS * (expected**0.5 + 1)))
    copied = rng.choice(inputs.count, (len(seeds), width), p=shares / shares.sum())
    data = inputs.data.take(trace.present, copied.ravel())
    covariates = sampling.covariate_rows(trace.model.trace(data, SAMPLING), data, copied.size)
    draws = {
        name: values.reshape(*copied.shape, *values.shape[1:])
        for name, values in sampling.draw(covariates, params, seeds[:1]).items()
    }
    pack = source.packer(inputs.take(copied[0]))

    def toy(k: int) -> "StoryRows":
        own = {name: values[k] for name, values in draws.items()}

        def table() -> Dataset:
            rows = inputs.data.take(trace.present, copied[k])
            whole = sampling.with_draws(trace, rows, own, 0)
            return whole.take(trace.present, np.arange(counts[k]))

        arrays = _with_values(inputs.take(copied[k]).arrays, own, 0)
        rows = pack(arrays, 1.0 * (np.arange(width) < counts[k]))
        return dataclasses.replace(rows, simulated=table)

    return [toy(k) for k in range(len(seeds))]


def _made_up_row(source: "StoryRows", params: Params) -> RowInputs:
    """A row for toys to copy, where the data have none."""
    trace, nothing = source.trace, Dataset({})
    if not trace.covariates:
        row = sampling.sample(trace.model.trace(nothing, SAMPLING), params, nothing, 1, 0)
        inputs = RowInputs(trace, trace.model.conformed(Dataset(row)), 1)
        if inputs.plan == source.rows.inputs.plan:
            return inputs
    raise DataError(
        "a story with covariates or continuous latents needs some rows to simulate others "
        "from: fit the results of sample instead"
    )
