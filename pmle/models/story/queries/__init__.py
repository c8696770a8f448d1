"""Questions to a story at given parameter values.

`sampling` runs it forwards. `query` sets up the rows that are asked about, `summaries` computes
their probabilities, moments and quantiles, and `posterior` presents those. `diagram` draws it.
"""
