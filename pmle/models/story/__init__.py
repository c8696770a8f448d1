"""Models that are written as a generative story for one row of the data.

- `story`, `iid`, `regression` and `row` are what the user calls, and `definition` does their work.
  `first_guesses` gives `iid` its start values, and `correlations` gives an `AR1` its own.
- `recording` traces the user's function into a graph, and `trace` finds what depends on what.
  `variables` holds the records that describe variables and columns.
- `program` computes one row's log-likelihood. It runs the graph with `replay`, sums over finite
  variables with `elimination`, and places continuous latents with `coordinates`.

The folder `packed` turns a table into that program's arrays, and `bound` makes a `Problem` of the
two. `integral` handles continuous and shared latents, `sequence` handles rows that follow one
another, `stream` handles rows that are not all in memory, and `queries` handles sampling and
posteriors.
"""
