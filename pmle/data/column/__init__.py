"""One column of data as NumPy (`record`), whatever it came from (`converting`)."""

from pmle.data.column.converting import LARGEST_COPY, to_column
from pmle.data.column.record import Column, end_to_end, shared_length

__all__ = ["LARGEST_COPY", "Column", "end_to_end", "shared_length", "to_column"]
