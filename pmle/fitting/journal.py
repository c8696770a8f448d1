"""Checkpoints: a record of each run of steps, from which a repeated search takes what is done.

The search is deterministic, so it asks for the same runs in the same order. A finished run is
answered from the record, and the one that was cut off goes on from its last state.
"""

import hashlib
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pmle.errors import ModelError
from pmle.fitting import archive
from pmle.models.hosts import Hosts

_LEAST_SECONDS = 0.5
_SHARE_OF_TIME = 0.05


class Journal:
    """The checkpoint at a path. Among several processes, only the first reads or writes it.

    `subject` names the model and the options. `probe` has numbers that they and the data set.
    """

    def __init__(self, path: Any, subject: dict[str, Any], probe: np.ndarray, hosts: Hosts) -> None:
        self._path, self._writes = Path(path), hosts.index == 0
        self._header = {"subject": subject, "probe": probe}
        runs: list[dict[str, Any]] = []
        with hosts.together():
            if self._writes and self._path.exists():
                runs = self._checked(subject, probe)
        self._runs, self._next, self._due = hosts.share(runs)[0], 0, 0.0
        self._latest = 0
        self.write()

    def _checked(self, subject: dict[str, Any], probe: np.ndarray) -> list[dict[str, Any]]:
        try:
            content = archive.read(self._path, "checkpoint")[1]
        except ValueError as error:
            raise ModelError(str(error)) from None
        differs = [name for name, own in subject.items() if content["subject"].get(name) != own]
        known = content["probe"]
        same = known.shape == probe.shape and np.allclose(known, probe, 1e-11, 0, equal_nan=True)
        if same and not differs:
            return content["runs"]
        cause = f"its {differs[0]} differs" if differs else "its objective or optimiser differs"
        raise ModelError(
            f"the checkpoint {self._path} is from another model, other data or other options "
            f"({cause}): delete it, or give another path"
        )

    def begin(
        self, stepper: Any, state: Any, frame: Any, steps: int
    ) -> tuple[Any, list[float], bool]:
        """The state that the next run had reached, its losses so far, and whether it stopped."""
        digest = hashlib.sha256(f"{type(stepper).__name__}{jax.tree.structure(state)}".encode())
        for leaf in jax.tree.leaves((frame, state.point)):
            digest.update(np.asarray(leaf).tobytes())
        self._next += 1
        for run in self._runs[self._next - 1 : self._next]:
            if run["key"] == digest.hexdigest() and len(run["losses"]) <= steps:
                fields = {
                    name: jax.tree.unflatten(jax.tree.structure(getattr(state, name)), leaves)
                    for name, leaves in run["state"].items()
                }
                fields = jax.tree.map(lambda leaf: leaf[()], fields)
                return state._replace(**fields), run["losses"].tolist(), run["stopped"]
        fresh = {"key": digest.hexdigest(), "losses": np.zeros(0), "state": {}, "stopped": False}
        self._runs[self._next - 1 :] = [fresh]
        return state, [], False

    def record(self, state: Any, losses: list[float], stopped: bool) -> None:
        """Note how far the current run has come, and write the file if it is time."""
        fields = {
            name: list(map(np.asarray, jax.tree.leaves(own)))
            for name, own in state._asdict().items()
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
        began = time.monotonic()
        if self._writes:
            archive.write(
                self._path, "checkpoint", self._header | {"runs": self._runs}, compress=False
            )
        self._due = began + max(_LEAST_SECONDS, (time.monotonic() - began) / _SHARE_OF_TIME)
