"""Laplace's approximation over many latents, of which each is linked to only a few others.

H is then sparse. JAX differentiates the density, NumPy factorises H, and Python runs the loops, so
the time to compile does not depend on the design.

- `laplace` finds the mode of any `Density`, and gives the integrals and their gradient.
- `terms` is the `Density` that is a sum of small terms, each of which reads a few latents.
- `opaque` is for a density that is one function, and `sparsity` finds which latents it links.
- `ordering` chooses the order in which latents are eliminated, `plan` lays the factor out in
  memory, and `cholesky` computes it, solves with it, and inverts H on the factor's pattern.
- `expansion` estimates the approximation's error from the next term of its series.
"""
