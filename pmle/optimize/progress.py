"""The progress bar."""

import functools
import sys
import threading
from typing import Self

import jax
from tqdm import tqdm

_DELAY_SECONDS = 2.0
"""Unless a bar was asked for, a fit that ends within this time shows none."""
_REDRAW_SECONDS = 0.5
"""Between steps the bar is drawn this often, so that its clock runs."""
_COMPILE_EVENTS = "/jax/core/compile/"
"""JAX reports the start and the end of tracing, lowering and compiling under this prefix."""


class _Compiler:
    """Whether JAX is tracing or compiling, in any thread."""

    def __init__(self) -> None:
        self._depths: dict[int, int] = {}
        """For each thread, how many stages have begun and not ended."""
        jax.monitoring.register_scalar_listener(functools.partial(self._count, 1))
        jax.monitoring.register_event_duration_secs_listener(functools.partial(self._count, -1))

    def _count(self, change: int, event: str, *_: object, **__: object) -> None:
        if event.startswith(_COMPILE_EVENTS):
            thread = threading.get_ident()
            if (depth := self._depths.get(thread, 0) + change) > 0:
                self._depths[thread] = depth
            else:
                self._depths.pop(thread, None)

    @property
    def is_busy(self) -> bool:
        return bool(self._depths)


_compiler = functools.cache(_Compiler)
"""JAX's listeners are global, so they are registered once, when a bar may first be shown."""


class Progress:
    """A count of steps on stderr. With `show=None`, it appears only for long fits at a terminal.

    It draws only as a context manager. A thread of its own does so while no steps are reported,
    since a model may take many seconds to compile before its first.
    """

    def __init__(self, show: bool | None, unit: str = "steps") -> None:
        self._show, self._unit = show, unit
        self._bar: tqdm | None = None
        self._count, self._objective = 0, ""
        self._timer: tuple[threading.Thread, threading.Event] | None = None

    def update(self, count: int, objective: float | None = None) -> None:
        """Record some more steps, and the objective that they reached."""
        self._count += count
        if self._timer is None:
            return
        if objective is not None:
            self._objective = f"objective {objective:.8g}"
        if (bar := self._bar) is not None:
            bar.set_postfix_str(self._objective, refresh=False)
            bar.update(self._count - bar.n)

    def _opened(self) -> tqdm:
        unit = f" {self._unit}"
        return tqdm(desc="pmle", unit=unit, initial=self._count, leave=False, file=sys.stderr)

    def _redraw_until(self, ended: threading.Event, compiler: _Compiler) -> None:
        while not ended.wait(_DELAY_SECONDS if self._bar is None else _REDRAW_SECONDS):
            if self._bar is None:
                self._bar = self._opened()
            self._bar.set_postfix_str("compiling" if compiler.is_busy else self._objective)

    def __enter__(self) -> Self:
        if self._show or (self._show is None and _at_terminal()):
            self._bar, ended = self._opened() if self._show else None, threading.Event()
            arguments = ended, _compiler()
            thread = threading.Thread(
                target=self._redraw_until, name="pmle progress", args=arguments, daemon=True
            )
            thread.start()
            self._timer = thread, ended
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer is not None:
            thread, ended = self._timer
            ended.set()
            thread.join()
        if self._bar is not None:
            self._bar.close()


def _at_terminal() -> bool:
    """Whether stderr is a terminal. It may also be None or closed, or a bare writer."""
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):
        return False
