"""From a `Problem` to a `Fit`.

- `fit` checks the arguments, and hands the problem to `solve`, which refits use too.
- `solve` turns it into an objective (`evaluate`) and looks for the best maximum (`search`). From
  there `reml` climbs to the restricted maximum, if that was asked for or there are smooths.
- `many` solves small problems of one shape together, for `groups` and the bootstrap.
- `remarks` checks a finished search for what the verdict cannot see.
- `record` is the `Fit` that the user sees. `estimation` holds what inference needs beyond that, and
  `sandwich` computes robust errors. `estimates` is a table of values with their intervals.
- `edges` brings estimates back from their bounds, so that a refit can start from them.
- `effects` tabulates a fit's random effects, and `smoothness` counts its smooths' degrees of
  freedom.
- `outcome` holds a draw against its fitted distribution in each row, for `residuals` and plots.
- `export` hands a model on to other JAX code, as a log-density or as a fit that can be traced.
- `summary` puts a fit into words, `report` lays out any table, and `storage` writes a fit to a
  file.

A *root* of a covariance C is a matrix R for which R R' = C. The `spread` is such a root on the
scale of the user's parameters.
"""
