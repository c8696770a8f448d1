"""What a checkpoint keeps of its search's model, data and options, to tell them from any others."""

import functools
import os
import zlib
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from pmle.data.column import Column
from pmle.errors import ModelError
from pmle.fitting.evaluate.objective import ModelObjective
from pmle.fitting.search.options import Options
from pmle.fitting.storage.checkpoint import Checkpoint
from pmle.models.problem import Problem
from pmle.models.tracing.traced import Traced, trace
from pmle.optimize.steps import Frame, OptaxStepper, Walk


def open_checkpoint(
    path: str | os.PathLike[str], problem: Problem, options: Options, columns: Iterable[Column]
) -> Checkpoint:
    """The checkpoint of this problem, these columns of data and these options."""
    layout, objective = problem.layout, ModelObjective(problem)
    # These names and the numbers below are part of the file format.
    stepper_name = "Transformation" if options.batch_size is None else "Minibatch"
    subject: dict[str, object] = {
        "parameters": list(layout.blocks),
        "optimizer": "NoneType" if options.optimizer is None else stepper_name,
        "starts": options.starts,
        "seed": options.seed,
        "batch_size": options.batch_size,
    }
    move = np.cos(np.arange(layout.size))
    points = [layout.start()[0] + length * move for length in (1e-3, 0.3, -3.0)]
    numbers = [*map(objective.value, points), *map(objective.log_prior, points)]
    graphs = {}
    if options.optimizer is not None and layout.size:
        stepper = OptaxStepper(options.optimizer)
        libraries = f"jax {jax.__version__}, optax {optax.__version__}"
        graphs[libraries] = traced_step(stepper, layout.size).fingerprint.hexdigest()
        numbers += _first_steps(stepper, layout.size)
    cells = (column.values.data if column.sparse else column.values for column in columns)
    digest = sum(zlib.crc32(np.ascontiguousarray(values).data) for values in cells)
    probe = np.array([*numbers, problem.n_obs, digest % 2**32])
    return Checkpoint(path, subject, probe, graphs, problem.hosts)


def _step_on_a_bowl(stepper: OptaxStepper, walk: Walk) -> Walk:
    size = len(walk.point)
    centre = np.cos(np.arange(size))
    return stepper.descend(lambda z: jnp.cosh(z - centre).sum(), walk, Frame.plain(size))[0]


def traced_step(stepper: OptaxStepper, size: int) -> Traced:
    """One step as a graph, with all of any schedule. Raises if the optimiser cannot take it."""
    try:
        return trace(functools.partial(_step_on_a_bowl, stepper), stepper.start(np.zeros(size)))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(
            f"the optimizer failed on one vector of {size} parameters, which pmle gives it "
            "with the keywords value, grad and value_fn. One that needs parameters of its "
            f"own type, as optax.lookahead does, cannot be used ({error!r})"
        ) from error


def _first_steps(stepper: OptaxStepper, size: int) -> list[float]:
    """Where a few steps down a fixed bowl lead, which tells rates and first states apart."""
    walk, places = stepper.start(np.zeros(size)), []
    step = jax.jit(functools.partial(_step_on_a_bowl, stepper))
    for _ in range(4):
        walk = step(walk)
        places.append(float(np.asarray(walk.point) @ np.cos(np.arange(size))))
    return places
