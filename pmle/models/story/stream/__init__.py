"""Rows that are not all in memory, because they are streamed from disk or held by other processes.

`blocks` cuts them into blocks of whole units, and `source` presents those as one `RowSource`. A
block here is a batch of rows, which has nothing to do with the blocks of `pmle.latents`.
"""
