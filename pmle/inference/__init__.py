"""What can be learnt from a finished fit: intervals, tests and comparisons.

- `wald`, `profile` and `bootstrap` each give intervals for a `quantity`, as `Estimates`.
  A quantity that depends on the fit, as a prediction does, is `derived` from it first.
- `hypotheses` has the joint Wald tests. `robust` chooses a sandwich for them and for `wald`, and
  `multiplicity` adjusts for many tests. `axis_labels` names a function's entries, and `stacking`
  repeats a method for each group of a `Fits`.
- `walk` follows one profile. `penalised` finds its points, each from the last by `continuation` if
  it can. `surface` finds those of two scalars on a grid.
- `replicates` makes and fits a bootstrap's data, and `label_switching` matches their mixture
  components.
- `comparison`, `evidence` and `validation` weigh one model against another.
- `prediction` is a quantity for those methods: a mean in the rows that `grid` lays out, which
  `columns` describes. `nesting` finds the columns of which each group has its own value.
- `goodness` tests one model against its data.
- `requirements` and `same_data` refuse the fits for which a method would mislead.
- `conjugacy` alone is exact and needs no fit.

Whatever refits builds a new `Problem` and hands it to `pmle.fitting`.
"""
