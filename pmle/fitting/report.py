"""Results as tables, in plain text and in HTML."""

import html
import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit
from tabulate import tabulate

from pmle.params.transforms import link, link_slope, unlink

MOST_ROWS = 100
_ZERO = 1e-7
"""In standard errors. An estimate nearer to 0 than this is what the optimiser left of 0."""
_HUGE = 1e11
"""From here on, the decimals of a log-likelihood are rounding error."""
_HEADER_PADDING = 2
"""The spaces that tabulate adds to a header."""
_LEAST_P_VALUE = 1e-16
"""No approximation that a test rests on reaches below this."""


class Section(NamedTuple):
    """A table of text."""

    headers: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Report:
    """A title, a table of text, any further tables, and lines below them."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    lines: Sequence[str] = ()
    further: Sequence[Section] = ()

    def _tables(self, style: str) -> Iterator[str]:
        tables = [(self.headers, self.rows), *self.further]
        firsts = [len(row[0]) for _, rows in tables for row in rows]
        width = max(
            firsts + [len(headers[0]) + _HEADER_PADDING for headers, _ in tables[1:]], default=0
        )
        for headers, rows in (table for table in tables if table[1]):
            if self.further and style != "html":  # so that the tables' columns line up
                headers = [headers[0].ljust(width - _HEADER_PADDING), *headers[1:]]
            align = ["left", *["right"] * (len(headers) - 1)]
            yield tabulate(rows, headers, style, disable_numparse=True, colalign=align)

    def text(self) -> str:
        """For a terminal or an email."""
        lines = "\n".join(textwrap.fill(line, 92, subsequent_indent="  ") for line in self.lines)
        return "\n\n".join(part for part in (self.title, *self._tables("simple"), lines) if part)

    def html(self) -> str:
        """For a notebook."""
        tables, lines = "".join(self._tables("html")), "<br>".join(map(html.escape, self.lines))
        for tag in ("td", "th"):  # A notebook aligns to the right unless it is told otherwise.
            tables = tables.replace(f"<{tag}>", f'<{tag} style="text-align: left;">')
        return f"<div><p><b>{html.escape(self.title)}</b></p>{tables}<p>{lines}</p></div>"


class Reported:
    """A result that prints as its report, and shows as HTML in a notebook."""

    def _report(self) -> Report:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return self._report().html()

    def __repr__(self) -> str:
        return self._report().text()


def number(value: float, error: float = math.nan) -> str:
    """A number to 5 digits, or more if its error needs them; a dash for NaN."""
    if math.isnan(value):
        return "-"
    digits = 5
    if error > 0 and 0 < abs(value) < math.inf and error < math.inf:
        if abs(value) < _ZERO * error:
            return "0"
        digits = min(max(digits, math.ceil(math.log10(abs(value) / error)) + 2), 16)
    return f"{value:.{digits}g}"


def fixed(value: float, decimals: int) -> str:
    """A number to so many decimals, or in scientific notation if it is huge."""
    return f"{value:.{decimals}f}" if not abs(value) >= _HUGE else f"{value:.6e}"


def p_value_text(p_value: float) -> str:
    """A p-value to 3 digits; a dash for NaN."""
    if math.isnan(p_value):
        return "-"
    return f"<{_LEAST_P_VALUE:g}" if p_value < _LEAST_P_VALUE else f"{p_value:#.3g}"


def df_text(df: float) -> str:
    """Degrees of freedom to one decimal, or none if they are whole."""
    return "-" if math.isnan(df) else f"{df:.1f}".removesuffix(".0")


def wald_ends(
    values: np.ndarray,
    errors: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    level: float | np.ndarray,
    df: float | np.ndarray = np.inf,
) -> list[np.ndarray]:
    """A z or t interval on each value's log or logit scale, so that it stays within the range."""
    with np.errstate(all="ignore"):
        half = stdtrit(df, 0.5 + level / 2) * errors * link_slope(values, low, high)
        centre = link(values, low, high)
    return [np.where(errors == 0, values, unlink(centre + s * half, low, high)) for s in (-1, 1)]


def wald_tests(
    differences: np.ndarray, errors: np.ndarray, df: np.ndarray
) -> dict[str, np.ndarray]:
    """The columns of two-sided z or t tests, given each value's difference from its null."""
    statistic = differences / np.where(errors > 0, errors, np.nan)
    return {"statistic": statistic, "df": df, "p_value": 2 * stdtr(df, -np.abs(statistic))}


def estimate_table(
    heading: str, names: Sequence[str], columns: Mapping[str, np.ndarray], level: float
) -> Section:
    """The first `MOST_ROWS` rows, from the columns of `Estimates.to_dict`."""
    columns = {name: column[:MOST_ROWS] for name, column in columns.items()}
    errors, percent = columns["stderr"], f"{100 * level:g}%"
    is_t = np.isfinite(columns.get("df", np.inf)).any()
    cells: dict[str, Iterable[str]] = {
        heading: names[:MOST_ROWS],
        "estimate": map(number, columns["value"], errors),
        "std. error": map(number, errors),
        f"{percent} lower": map(number, columns["lower"], errors),
        f"{percent} upper": map(number, columns["upper"], errors),
    }
    if is_t:
        cells["df"] = map(df_text, columns["df"])
    if np.nan_to_num(columns.get("null", 0)).any():
        cells["null"] = map(number, columns["null"])
    if "statistic" in columns:
        statistics = columns["statistic"].round(2) + 0.0  # which turns -0 into 0
        cells["t" if is_t else "z"] = ("-" if np.isnan(x) else fixed(x, 2) for x in statistics)
        cells["p-value"] = map(p_value_text, columns["p_value"])
    return Section(list(cells), [list(row) for row in zip(*cells.values(), strict=True)])


def counted(count: float, noun: str) -> str:
    """A count with its noun, in the plural unless it is 1."""
    return f"{count:,.10g} {noun}{'' if count == 1 else 's'}"


def left_out(count: int, shown: int, where: str) -> list[str]:
    """A line on the rows that a table does not show, if there are any."""
    return [f"... and {count - shown:,} more: see {where}."] if count > shown else []
