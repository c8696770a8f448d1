"""The bootstrap.

- `bootstrap` gives the intervals. `replicates` makes and fits its data sets, and `label_switching`
  matches their mixture components.
"""
