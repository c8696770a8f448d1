"""Numerical building blocks. Nothing in this package knows about models or data.

- `logspace`, `special`, `masses` and `tails` hold log-scale arithmetic and special functions, and
  `partials` gives such functions closed-form derivatives.
- `quadrature` and `inversion` hold integration and bisection. The folder `normalizing` integrates
  a user's density.
- `chains` and `blocked_chains` hold the forward algorithm for hidden Markov chains, and
  `recurrences` differentiates any long loop over time.
- `arrays`, `forward`, `compiling` and `settings` adapt JAX's arrays, derivatives and compiler. The
  folder `graphs` reads and edits what JAX has traced, and `blas` limits NumPy's threads.
"""
