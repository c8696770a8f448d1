"""Models that are written as a generative story for one row of the data.

- `story`, `iid`, `regression` and `row` are what the user calls, and `definition` does their work.
  `first_guesses` gives `iid` its start values, and `correlations` gives an `AR1` its own.
- `recording` traces the user's function into a graph, and `trace` finds what depends on what.
  `variables` holds the records that describe variables and columns.
- `inputs` plans which variables to marginalise. It reads each row's cells with `cells`, the rows
  that share a latent with `sharing`, and the columns that latents lie along with `times`.
- `program` computes one row's log-likelihood. It runs the graph with `replay`, sums over finite
  variables with `elimination`, and places continuous latents with `coordinates`.
- `binding` joins a story to data, and `sources` presents the result to the fitting code, as
  `grouped` does if there is an integral. `simulating` makes replicates of those rows.
- `packing` holds rows in the padded pieces that `chunking` cuts, `sufficient` and `pooling` shorten
  them, and `faults` explains bad ones. `counting` finds the rows from which a formula learns.

The folder `integral` handles continuous and shared latents, `sequence` handles rows that follow
one another, `stream` handles rows that are not all in memory, and `queries` handles sampling and
posteriors.
"""
