"""The traces of a model's function that one call has made, or that one fit keeps."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from pmle.models.formula.design import Design
from pmle.models.tracing.digest import as_numpy
from pmle.models.tracing.reading import Reading
from pmle.models.tracing.traced import Fingerprint, Traced
from pmle.params.layout import Layout

_MOST_READINGS = 64
"""How many traces a fit keeps, for data of as many different forms."""
_lock = threading.Lock()


class Reference(NamedTuple):
    """A fitted model's function and prior, in a form against which they can be traced again."""

    settings: object
    """What the model needs, in place of data, to make the same trace."""
    fingerprints: list[Fingerprint]
    designs: dict[str, Design]
    """Those with which it was traced. A group of `fit_each` may alias other columns."""


class Traces:
    """Within one call the function is traced once for each form of the data.

    A fit keeps its traces, and with them the function as it was. Once they have a `reference`, a
    further trace may be made only if the function still matches it.
    """

    def __init__(self) -> None:
        self.readings: list[Reading[Any]] = []
        self.priors: dict[Layout, Traced | None] = {}
        self.expected_rows: dict[Layout, Traced] = {}
        self.reference: Reference | None = None

    def find(self, suits: Callable[[Reading[Any]], bool]) -> Reading[Any] | None:
        """The latest trace that suits."""
        return next(filter(suits, self.readings), None)

    def keep(self, reading: Reading[Any]) -> None:
        """Keep a new trace. The first stays for good, since it is the fit's own."""
        with _lock:
            self.readings = [reading, *self.readings[:-1][:_MOST_READINGS], *self.readings[-1:]]

    def __getstate__(self) -> dict[str, object]:
        # A graph cannot be pickled, so only the reference travels.
        reference = self.reference and self.reference._replace(
            fingerprints=[
                Fingerprint(text, tuple(map(as_numpy, constants)))
                for text, constants in self.reference.fingerprints
            ]
        )
        return vars(Traces()) | {"reference": reference}
