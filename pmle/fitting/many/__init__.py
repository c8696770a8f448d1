"""Solve many small problems of one shape, such as groups or bootstrap replicates.

`batch` climbs them all in one compiled loop, and leaves those that are not regular to `solve`.
`together` runs many such whole searches in `lockstep`, to share their compiled calls.
"""
