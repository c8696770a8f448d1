"""What can be learnt from a finished fit: intervals, tests and comparisons.

- `wald` gives intervals for a `quantity`, as do the folders `profiles` and `resampling`. A quantity
  that depends on the fit, as those of the folder `predictions` do, is `derived` from it first.
- `hypotheses` has the joint Wald tests. `robust` chooses a sandwich for them and for `wald`, and
  `multiplicity` adjusts for many tests. `axis_labels` names a function's entries, and `stacking`
  repeats a method for each group of a `Fits`.
- `goodness` tests one model against its data, and the folder `comparing` against other models.
- `requirements` refuses the fits for which a method would mislead.
- `conjugacy` alone is exact and needs no fit.

Whatever refits builds a new `Problem` and hands it to `pmle.fitting`.
"""
