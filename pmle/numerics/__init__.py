"""Numerical building blocks. Nothing in this package knows about models or data.

- `logspace`, `special`, `masses` and `tails` hold log-scale arithmetic and special functions.
- `quadrature` and `inversion` hold integration and bisection. The folder `normalizing` integrates
  a user's density, and `jaxprs` reads graphs. `hoisting` moves work out of loops.
- `scalars` splits short arrays into their entries and `lookups` turns indexing into selections,
  which are quicker within a loop over time. `recurrences` differentiates such a loop.
- `chains` and `blocked_chains` hold the forward algorithm for hidden Markov chains.
- `metering` stops a user's loop that takes too many steps.
- `partials` gives such functions closed-form derivatives.
- `arrays`, `forward`, `compiling` and `settings` adapt JAX's arrays, derivatives and compiler.
- `rewriting` edits a graph before it is compiled: `callbacks` keeps host callbacks in float64, and
  `lapack` works around a deadlock in older versions of JAX.
"""
