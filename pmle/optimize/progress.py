"""The progress bar."""

import sys
import time
from typing import Any, Self

from tqdm import tqdm

_PATIENCE_SECONDS = 2.0


class Progress:
    """Counts steps on stderr. With `show=None`, only at a terminal and once a fit proves long."""

    def __init__(self, show: bool | None, unit: str = "steps") -> None:
        self._show, self._unit = show, unit
        self._bar: Any = None
        self._due = time.perf_counter() + (0 if show else _PATIENCE_SECONDS)
        self._count = 0

    def update(self, count: int, objective: float | None = None) -> None:
        """Record some more steps, and the objective that they reached."""
        self._count += count
        if self._bar is None:
            if self._show is False or time.perf_counter() < self._due:
                return
            disable = False if self._show else None  # tqdm's None: unless at a terminal
            self._bar = tqdm(
                desc="pmle", unit=f" {self._unit}", leave=False, disable=disable, file=sys.stderr
            )
            count = self._count
        if objective is not None:
            self._bar.set_postfix_str(f"objective {objective:.8g}", refresh=False)
        self._bar.update(count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
