"""Numerical building blocks. Nothing in this package knows about models or data.

- `logspace`, `special` and `tails` hold log-scale arithmetic and special functions.
- `quadrature`, `inversion` and `chains` hold integration, bisection and the forward algorithm.
- `arrays`, `forward`, `compiling` and `settings` adapt JAX's arrays, derivatives and compiler.
- `lapack` works around a deadlock in older versions of JAX.
"""
