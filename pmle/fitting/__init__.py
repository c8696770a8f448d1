"""From a `Problem` to a `Fit`.

`fit` checks the arguments, and hands the problem to `solve`, which every refit uses too. `solve`
turns it into an objective (`evaluate`) and looks for the best maximum (`search`). `batch` does the
same for many small problems at once, on behalf of `groups` and the bootstrap.

`record` is the `Fit` that the user sees, and `estimation` holds what inference needs beyond that.
`remarks` and `report` put a fit into words, and `storage` into a file.
"""
