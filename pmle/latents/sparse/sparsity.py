"""Find where H has entries, and then read them, from products of H with vectors alone.

A NaN in entry j of a vector spreads to entry i of the product if the code links the two latents,
even where the link's value happens to be 0. Blocks of columns are tested in that way, and those
that are linked to a row are cut finer until they are single columns.

Columns that share no row get one *colour*, and one product with their sum gives all their entries
(Curtis, Powell and Reid, 1974). A few *dense* rows would make every colour differ, so by symmetry
those are read as columns.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

Product = Callable[[np.ndarray], np.ndarray]
"""H times a vector."""

_PARTS = 8
"""Each round cuts every block of columns into this many."""
MOST_ENTRIES, _USUAL_LINKS = 5_000_000, 25
"""H may have the first number of entries, and the second number more for each latent."""


class TooLinked(MemoryError):
    """H has too many entries to be read by products."""

    def __init__(self, size: int, entries: int) -> None:
        super().__init__(
            f"the function links the {size:,} latents in at least {entries:,} pairs, and the limit "
            f"is {MOST_ENTRIES + _USUAL_LINKS * size:,}"
        )


def _ones(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> csr_array:
    return csr_array((np.ones(len(rows), bool), (rows, columns)), shape)


def _dense_rows(counts: np.ndarray, cost: int) -> np.ndarray:
    """The rows to read as columns, if each entry of the longest other takes `cost` products."""
    order = np.argsort(-counts, kind="stable")
    products = np.arange(len(counts) + 1) + cost * np.append(counts[order], 0)
    return order[: products.argmin()]


def _colours(links: csr_array) -> np.ndarray:
    """For each column in turn, the least colour that is in none of its rows yet."""
    columns = links.tocsc()
    indices, ends = columns.indices.tolist(), columns.indptr.tolist()
    used, colours = [0] * links.shape[0], []  # A row's colours are the bits of an integer.
    for start, end in itertools.pairwise(ends):
        taken = 0
        for row in indices[start:end]:
            taken |= used[row]
        bit = ~taken & (taken + 1)
        for row in indices[start:end]:
            used[row] |= bit
        colours.append(bit.bit_length() - 1)
    return np.array(colours)


def find_links(product: Product, size: int) -> csr_array:
    """A symmetric boolean matrix of the entries that H may have, with the whole diagonal.

    The product must be finite for finite vectors. Raises `TooLinked` if there are too many.
    """
    latents, width = np.arange(size), 1
    while width < size:
        width *= _PARTS
    # These are the pairs of a row and a block of `width` columns in which it may have an entry.
    rows, blocks = latents, np.zeros(size, int)
    found, count = [(latents, latents)], 0

    def reached(seeds: np.ndarray) -> np.ndarray:
        return np.isnan(product(np.where(seeds, np.nan, 0.0)))

    def note(entries: int) -> int:
        if count + entries > MOST_ENTRIES + _USUAL_LINKS * size:
            raise TooLinked(size, count + entries)
        return count + entries

    while width > 1 and len(rows):
        for row in (dense := _dense_rows(np.bincount(rows, minlength=size), _PARTS)):
            linked = np.flatnonzero(reached(latents == row))
            found.append((np.full(len(linked), row), linked))
            count = note(len(linked))
        kept = ~np.isin(rows, dense)
        rows, blocks = rows[kept], blocks[kept]
        colours = _colours(_ones(rows, blocks, (size, -(-size // width))))
        colour_of, width = colours[latents // width], width // _PARTS
        part_of, of_pairs = latents // width % _PARTS, colours[blocks]
        hits = np.zeros((len(rows), _PARTS), bool)
        for colour in np.unique(of_pairs):
            pairs, has_colour = np.flatnonzero(of_pairs == colour), colour_of == colour
            for part in range(_PARTS):
                hits[pairs, part] = reached(has_colour & (part_of == part))[rows[pairs]]
        note(int(hits.sum()))
        exists = (blocks[:, None] * _PARTS + np.arange(_PARTS)) * width < size
        pairs, parts = np.nonzero(hits & exists)
        rows, blocks = rows[pairs], blocks[pairs] * _PARTS + parts
    rows, columns = map(np.concatenate, zip(*found, (rows, blocks), strict=True))
    links = _ones(rows, columns, (size, size))
    return (links + links.T).tocsr()


class Colouring(NamedTuple):
    """How to read the entries of H from one product for each colour."""

    colours: np.ndarray
    """Each latent's."""
    places: list[np.ndarray]
    """For each colour, which of the entries its product gives."""
    sources: np.ndarray
    """For each entry, where in that product it is."""

    @staticmethod
    def of(rows: np.ndarray, columns: np.ndarray, size: int) -> "Colouring":
        """The colouring for these places, which include their mirror images."""
        is_dense = np.isin(np.arange(size), _dense_rows(np.bincount(rows, minlength=size), 1))
        sparse = ~is_dense[rows] & ~is_dense[columns]
        colours = _colours(_ones(rows[sparse], columns[sparse], (size, size)))
        first_unused = colours[~is_dense].max(initial=-1) + 1
        colours[is_dense] = first_unused + np.arange(np.count_nonzero(is_dense))
        mirrored = is_dense[rows] & ~is_dense[columns]
        of_entries = colours[np.where(mirrored, rows, columns)]
        order, ends = np.argsort(of_entries, kind="stable"), np.cumsum(np.bincount(of_entries))
        return Colouring(colours, np.split(order, ends[:-1]), np.where(mirrored, columns, rows))

    def seed(self, colour: int) -> np.ndarray:
        """The vector whose product gives a colour's entries."""
        return 1.0 * (self.colours == colour)
