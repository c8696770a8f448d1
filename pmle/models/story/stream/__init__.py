"""Rows that are not all in memory: streamed from disk, or held by other processes.

`blocks` cuts them into blocks of whole units, and `source` presents those as one `RowSource`.
"""
