"""The devices of a fit, and the exchanges among the processes that they belong to."""

import collections
import contextlib
import pickle
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from pmle.errors import DataError, ModelError, listing
from pmle.numerics.settings import pmle_settings

Value = TypeVar("Value")

_BLOCK_BYTES = 4096
"""A message is padded to this times a power of two, since each new size compiles again."""


class _AlreadyShared(Exception):
    """The cause of an error that came from another process, so that it is not sent round again."""


@dataclass(frozen=True)
class Hosts:
    """This process's devices, if any were named, and whether other processes take part.

    All processes run the same search in step, so each exchange is called by all, in one order.
    """

    devices: tuple[jax.Device, ...] = ()
    several: bool = False

    @staticmethod
    def of(devices: object) -> "Hosts":
        """From the option `devices`: JAX devices, or how many of `jax.devices()` to use."""
        if devices is None:
            return Hosts()
        if type(devices) is int and 1 <= devices <= jax.device_count():
            devices = jax.devices()[:devices]
        chosen: list[jax.Device] = (
            list(devices) if isinstance(devices, Sequence | np.ndarray) else [devices]
        )
        valid = chosen and all(isinstance(device, jax.Device) for device in chosen)
        if not valid or len(set(chosen)) < len(chosen):
            raise ModelError(
                "devices must be distinct JAX devices, such as jax.devices(), or a count from 1 "
                f"to {jax.device_count()}, not {devices!r}"
            )
        processes = {device.process_index for device in chosen}
        if processes not in ({jax.process_index()}, set(range(jax.process_count()))):
            raise ModelError("devices must be this process's own, or include some of every one's")
        counts = collections.Counter(device.process_index for device in jax.devices())
        if len(processes) > 1 and len(set(counts.values())) > 1:
            raise ModelError(
                "JAX can exchange results only among processes that have equally many devices, "
                f"but these have {listing(counts.values())}"
            )
        local = tuple(device for device in chosen if device.process_index == jax.process_index())
        return Hosts(local, len(processes) > 1)

    @property
    def index(self) -> int:
        """This process's place among them."""
        return jax.process_index() if self.several else 0

    @property
    def count(self) -> int:
        """How many processes take part."""
        return jax.process_count() if self.several else 1

    def _gather(self, array: np.ndarray) -> np.ndarray:
        try:
            with pmle_settings():
                return np.asarray(process_allgather(array))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            raise ConnectionError(f"another process of this fit has stopped: {error}") from error

    def share(self, value: Value) -> list[Value]:
        """Every process's value, in their order. If one shares an error, all raise it."""
        if not self.several:
            return [value]
        sent = np.frombuffer(pickle.dumps(value), np.uint8)
        lengths = self._gather(np.array([len(sent)]))[:, 0]
        size = _BLOCK_BYTES * 2 ** int(lengths.max() // _BLOCK_BYTES).bit_length()
        rows = self._gather(np.pad(sent, (0, size - len(sent))))
        values = [pickle.loads(row[:n].tobytes()) for row, n in zip(rows, lengths, strict=True)]
        for process, received in enumerate(values):
            if isinstance(received, DataError | ModelError):
                raise type(received)(f"in process {process}, {received}") from _AlreadyShared()
        return values

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Within this, an error in one process's rows is raised by all, so that none waits."""
        try:
            yield
        except (DataError, ModelError) as error:
            if not self.several or isinstance(error.__cause__, _AlreadyShared):
                raise
            self.share(error)
        self.share(None)

    def add(self, array: np.ndarray, at: np.ndarray) -> np.ndarray:
        """The sum of all processes' arrays, which all must have computed `at` the same point."""
        if not self.several:
            return array
        rows = self._gather(np.append(array, zlib.crc32(at.tobytes())))
        if np.ptp(rows[:, -1]):
            raise ModelError(
                "the processes are out of step: give all the same model and options, and run them "
                "on the same kind of processor"
            )
        return rows[:, :-1].sum(axis=0).reshape(array.shape)
