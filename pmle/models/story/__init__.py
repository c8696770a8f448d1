"""Models that are told one row at a time.

`story` and `iid` are what the user calls, and `row` is what the user's function is handed.
`recording` traces that function once, and `trace` works out what in it depends on what. `inputs`
turns columns into each row's cells, and decides what must be summed out. `program` computes one
row's log-likelihood, by `replay` and `elimination`. `binding` puts these together, and `sources`
holds the resulting rows.

The folder `integral` handles continuous and shared latents, `stream` rows that are not all in
memory, and `queries` sampling and posteriors.
"""
