"""Numerical building blocks. Nothing in this package knows about models or data.

- `logspace`, `special`, `masses` and `tails` hold log-scale arithmetic and special functions.
- `quadrature`, `inversion` and `chains` hold integration, bisection and the forward algorithm.
- `partials` gives such functions closed-form derivatives.
- `arrays`, `forward`, `compiling` and `settings` adapt JAX's arrays, derivatives and compiler.
"""
