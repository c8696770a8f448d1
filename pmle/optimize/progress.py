"""The progress bar."""

import sys
import time
from typing import Self

from tqdm import tqdm

_DELAY_SECONDS = 2.0
"""Unless a bar was asked for, a fit that ends within this time shows none."""


class Progress:
    """A count of steps on stderr. With `show=None`, it appears only for long fits at a terminal."""

    def __init__(self, show: bool | None, unit: str = "steps") -> None:
        self._show, self._unit = show, unit
        self._bar: tqdm | None = None
        self._due = time.perf_counter() + (0 if show else _DELAY_SECONDS)
        self._count = 0

    def update(self, count: int, objective: float | None = None) -> None:
        """Record some more steps, and the objective that they reached."""
        self._count += count
        if self._bar is None:
            if self._show is False or time.perf_counter() < self._due:
                return
            # With `disable=None`, tqdm draws only if stderr is a terminal.
            disable = False if self._show else None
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
