"""Checkpoints: a record of each run of steps, from which a repeated search takes what is done.

The search is deterministic, so it asks for the same runs in the same order. A finished run is
answered from the record, and the one that was cut off goes on from its last state. A run is
recognised by where it starts, to within rounding: a GPU's sums differ in their last bits.
"""

import hashlib
import os
import time
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pmle.errors import FitWarning, ModelError
from pmle.fitting.storage import archive
from pmle.models.hosts import Hosts
from pmle.models.tracing.digest import as_numpy, is_key
from pmle.numerics.arrays import PyTree
from pmle.optimize.steps import Frame, State

_LEAST_SECONDS = 0.5
_SHARE_OF_TIME = 0.05
"""Writes are at least that far apart, and take at most this share of a fit's time."""
_SAME_PROBE = 1e-11
"""The relative difference up to which two objectives, at the probe's points, are the same."""
_LAST_DIGITS = 1e-14
"""The share of a vector's largest entry that rounding may leave in each of the others."""
_ROUNDING = 1e-9
"""The relative difference up to which two computations of one number count as the same."""

Run = dict[str, Any]


class Checkpoint:
    """The checkpoint at a path. Among several processes, only the first reads or writes it.

    `subject` names the model and the options. `probe` has numbers that they and the data set.
    `graphs` has a hash of the optimiser's graph, by the versions of the libraries that traced it.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        subject: dict[str, object],
        probe: np.ndarray,
        graphs: dict[str, str],
        hosts: Hosts,
    ) -> None:
        self._path, self._writes = Path(path), hosts.index == 0
        self._header: dict[str, Any] = {"subject": subject, "probe": probe, "graphs": graphs}
        runs: list[Run] = []
        with hosts.together():
            if self._writes and self._path.exists():
                runs = self._checked(subject, probe)
        self._runs, self._next, self._due = hosts.share(runs)[0], 0, 0.0
        self._latest, self._warned = 0, False
        self.write()

    def _checked(self, subject: dict[str, object], probe: np.ndarray) -> list[Run]:
        try:
            content = archive.read(self._path, "checkpoint")[1]
        except ValueError as error:
            raise ModelError(str(error)) from None
        differs = [name for name, value in subject.items() if content["subject"].get(name) != value]
        known = content["probe"]
        same = known.shape == probe.shape and np.allclose(
            known, probe, _SAME_PROBE, 0, equal_nan=True
        )
        # Graphs can be compared only if the same versions of the libraries made them.
        same &= all(
            content.get("graphs", {}).get(libraries, digest) == digest
            for libraries, digest in self._header["graphs"].items()
        )
        if same and not differs:
            return content["runs"]
        cause = f"its {differs[0]} differs" if differs else "its objective or optimiser differs"
        raise ModelError(
            f"the checkpoint {self._path} is from another model, other data or other options "
            f"({cause}): delete it, or give another path"
        )

    def begin(
        self, name: str, state: State, frame: Frame, steps: int
    ) -> tuple[State, list[float], bool]:
        """The state that the next run had reached, its losses so far, and whether it stopped."""
        kind = f"{name}{jax.tree.structure(state)}"
        start = [_summary(np.asarray(leaf)) for leaf in jax.tree.leaves((frame, state.point))]
        self._next += 1
        for run in self._runs[self._next - 1 : self._next]:
            if "key" in run and _from_format_1(self._runs[self._next - 1 :], kind, frame, state):
                run.update(kind=kind, start=start)
            alike = run.get("kind") == kind and all(map(_same, run["start"], start))
            if alike and len(run["losses"]) <= steps:
                fields = {
                    field: _restored(arrays, getattr(state, field))
                    for field, arrays in run["state"].items()
                }
                return state._replace(**fields), run["losses"].tolist(), run["stopped"]
        fresh = {"kind": kind, "start": start, "losses": np.zeros(0), "state": {}, "stopped": False}
        self._runs[self._next - 1 :] = [fresh]
        return state, [], False

    def record(self, state: State, losses: list[float], stopped: bool) -> None:
        """Note how far the current run has come, and write the file if it is time."""
        fields = {
            name: list(map(as_numpy, jax.tree.leaves(value)))
            for name, value in state._asdict().items()
        }
        if "inner" in fields and self._latest != self._next:
            self._latest = self._next  # an optimiser's memory is large, and only its last is needed
            for run in self._runs[: self._next - 1]:
                run["state"].pop("inner", None)
        self._runs[self._next - 1].update(
            state=fields, losses=np.array(losses), stopped=bool(stopped)
        )
        if time.monotonic() > self._due:
            self.write()

    def write(self) -> None:
        """Write the file, and leave enough time before the next that writing costs little."""
        began, content = time.monotonic(), self._header | {"runs": self._runs}
        try:
            if self._writes:
                archive.write(self._path, "checkpoint", content, compress=False)
        except OSError as error:
            if not self._warned:
                message = f"The checkpoint could not be written, and the fit goes on: {error}"
                warnings.warn(message, FitWarning, 2)
            self._warned = True
        self._due = began + max(_LEAST_SECONDS, (time.monotonic() - began) / _SHARE_OF_TIME)


def _summary(array: np.ndarray) -> np.ndarray:
    """A vector as it is, and a matrix by its product with a fixed vector."""
    return array if array.ndim < 2 else np.abs(array) @ (2 + np.cos(np.arange(array.shape[1])))


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two vectors are equal but for rounding, which an entry near 0 has from the rest."""
    slack = _LAST_DIGITS * np.abs(b[np.abs(b) < 1e100]).max(initial=0)
    return a.shape == b.shape and np.allclose(a, b, _ROUNDING, slack, equal_nan=True)


def _restored(arrays: list[np.ndarray], like: PyTree) -> PyTree:
    """A part of a state from its arrays, some of which may stand for random keys."""
    leaves, structure = jax.tree.flatten(like)
    restored = [
        jax.random.wrap_key_data(jax.numpy.asarray(array), impl=jax.random.key_impl(leaf))
        if is_key(leaf)
        else array[()]
        for array, leaf in zip(arrays, leaves, strict=True)
    ]
    return jax.tree.unflatten(structure, restored)


def _from_format_1(runs: list[Run], kind: str, frame: Frame, state: State) -> bool:
    """Whether the first of these runs, in format 1, starts here. If so, it is converted.

    Format 1 knew a run by a hash of its start. There a user's optimiser stepped in offsets from the
    start of its climb, so the converted run tells the next one where that was.
    """
    run: Run = runs[0]
    point = np.asarray(state.point)
    earlier = [(frame.origin, point), (point, np.zeros_like(point)), *run.get("follows", ())]
    for origin, offset in earlier:
        digest = hashlib.sha256(kind.encode())
        for leaf in jax.tree.leaves((frame._replace(origin=origin), offset)):
            digest.update(np.asarray(leaf).tobytes())
        if digest.hexdigest() == run["key"] and _same(origin + offset, frame.origin + point):
            del run["key"]
            if "best_point" in run["state"]:
                points = [run["state"][name] for name in ("point", "best_point")]
                for following in [later for later in runs[1:] if "best_point" in later["state"]][
                    :1
                ]:
                    following["follows"] = [(origin, leaves[0]) for leaves in points]
                for leaves in points:
                    leaves[0] = leaves[0] + (origin - frame.origin)
            return True
    return False
