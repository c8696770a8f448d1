"""From a user's function and a table to a `Problem` that `pmle.fitting` can solve.

- `model` is what the user holds, and `definition` is what lies behind it. There are two kinds:
  the folders `log_joint` and `story`. Either may have `priors`, and a story a `row_count`.
- `formula` has the linear predictors that either kind may declare.
- `tracing` runs the function to get a `Reading`: a JAX graph (`Traced`), and notes on the columns
  that it read. `traces` caches those, and `program` compiles them.
- `bind` joins a program to checked rows as a `problem`, on the devices of `hosts`. `pieces` helps
  with rows that are cut into padded pieces.
- `traced_data` takes the place of `bind` for arrays that JAX is tracing.
- `marginal` is the likelihood of a model whose latents need a sparse Laplace approximation, and
  `latent_arrays` is that of a log-joint.
- `explain` says why an objective is not finite, and `linearity` whether one start will do.
- `identity` and `probing` let a saved fit recognise its model.
- `table` is the probability table that a story's `joint` returns.
"""
