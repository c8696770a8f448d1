"""Profile likelihoods.

- `profile` gives the intervals, and follows each quantity by a `walk`.
- `penalised` finds a walk's points, each from the last by `continuation` if it can.
- `surface` finds those of two scalars on a grid, for a contour.
"""
