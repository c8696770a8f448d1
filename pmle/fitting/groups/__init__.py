"""One fit for each group of rows.

`each` is `pmle.fit_each`. `grouping` splits the rows and stacks the groups into batches. `results`
collects their fits, mostly as arrays, and `fits` is the `Fits` that the user sees.
"""
