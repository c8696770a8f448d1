"""Run many tasks as coroutines, so that the calls that they have in common are made in batches.

Each task is ordinary code on a thread of its own, but only one thread runs at a time, in a fixed
order. A task runs until it asks for a call. Once all are waiting, the call that most of them want
is made for them together. Passing from one thread to the next costs a tenth of a compiled call.
"""

import collections
import threading
from collections.abc import Callable

import jax
import numpy as np

from pmle.numerics.settings import pmle_settings

Batched = Callable[[list[np.ndarray]], np.ndarray]
"""From the arguments of some tasks, to a matrix with the result for each as a row."""


class _Cancelled(BaseException):
    """Ends a task when another has failed, or the user has interrupted."""


def _closed_gate() -> "threading.Lock":
    gate = threading.Lock()
    gate.acquire()
    return gate


class Lockstep:
    """One run of `count` tasks, which are known by their numbers."""

    def __init__(self, count: int) -> None:
        # A thread sleeps at its closed gate, until the thread whose turn has ended opens it.
        self._gates, self._all_waiting = [_closed_gate() for _ in range(count)], _closed_gate()
        self._ready = collections.deque(range(count))
        self._waiting: dict[Batched, dict[int, np.ndarray]] = {}
        self._answers: dict[int, np.ndarray | Exception] = {}
        self._errors: list[BaseException] = []
        self._cancelled, self._passing = False, threading.Lock()

    def call(self, task: int, function: Batched, argument: np.ndarray) -> np.ndarray:
        """From within a task: wait for the function's result for this argument, or its error."""
        self._waiting.setdefault(function, {})[task] = argument
        self._pass_on()
        self._wait_for_turn(task)
        if isinstance(answer := self._answers.pop(task), Exception):
            raise answer
        return answer

    def run(self, function: Callable[[int], None]) -> None:
        """Call the function for each task. The first error ends them all, and is raised here."""
        device = jax.config.jax_default_device  # type: ignore[attr-defined]

        def work(task: int) -> None:
            try:
                self._wait_for_turn(task)
                with pmle_settings(), jax.default_device(device):
                    function(task)
            except BaseException as error:
                self._errors.append(error)
            self._pass_on()

        threads = [threading.Thread(target=work, args=(task,)) for task in self._ready]
        try:
            for thread in threads:
                thread.start()
            while self._take_turns():
                self._answer(max(self._waiting, key=lambda wanted: len(self._waiting[wanted])))
        finally:
            self._cancel()
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join()

    def _take_turns(self) -> bool:
        """Let each task that is ready run until it waits or ends. Returns whether any waits."""
        self._pass_on()
        self._all_waiting.acquire()
        if self._errors:
            raise self._errors[0]
        return bool(self._waiting)

    def _answer(self, function: Batched) -> None:
        asked = self._waiting.pop(function)
        try:
            self._answers.update(zip(asked, function(list(asked.values())), strict=True))
        except Exception as error:
            self._answers.update(dict.fromkeys(asked, error))
        self._ready.extend(asked)

    def _pass_on(self) -> None:
        """Wake the next task that is ready, or else the thread that called `run`."""
        with self._passing:
            if not self._cancelled:
                goes_on = self._ready and not self._errors
                (self._gates[self._ready.popleft()] if goes_on else self._all_waiting).release()

    def _wait_for_turn(self, task: int) -> None:
        self._gates[task].acquire()
        if self._cancelled:
            raise _Cancelled

    def _cancel(self) -> None:
        """Open every gate. A task that is running stops at its next call."""
        with self._passing:
            self._cancelled = True
            for gate in self._gates:
                if gate.locked():
                    gate.release()
