"""Join a story to data, as a `Problem`.

- `binding` does so. `counting` finds the rows from which a formula learns, and `faults` explains
  bad ones.
- `sources` presents the rows to the fitting code, as `grouped` does if there is an integral.
  `simulating` makes replicates of them.
"""
