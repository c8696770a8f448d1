"""One column of data as a NumPy array, whatever library it came from.

`record` defines `Column`, and `converting` makes one from a list, an array, a series or a table.
"""

from pmle.data.column.converting import LARGEST_COPY, to_column
from pmle.data.column.record import Column, end_to_end, shared_length

__all__ = ["LARGEST_COPY", "Column", "end_to_end", "shared_length", "to_column"]
