"""Stories that unfold in time, in which a row reads what the row before it left.

Whatever is read with `row.previous` is a *carry* here, also if it is only a draw's or a covariate's
value. Once each row has its carries' previous values among its cells, it is an ordinary row, and
the rest of the engine serves it as it is. The unseen finite variables that carries depend on form
the *chain*, a hidden Markov chain whose *state* is their joint value.

- `ordering` finds the sequences in a table, and `lanes` packs them side by side.
- `memory` records `row.previous` and `row.carry` while the story is traced.
- `links` plans which carries to compute and which variables form the chain.
- `recursion` computes the carries and runs the forward algorithm.
- `history` answers queries given the earlier rows, and `forecast` simulates later ones.
"""
