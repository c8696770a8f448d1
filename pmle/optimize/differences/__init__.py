"""Finite differences for the derivatives that a loss lacks, or that are slow to compile.

- `gradients` gives the Hessian of a loss that has only a gradient, and `values` gives both for one
  with only values. They serve at any point, flat or kinked too, and `base` is their interface.
- `noise` measures how rough a loss is, which sets the steps for `values`.
- `shortcut` saves compiling an exact Hessian, as long as the point is an easy one.
"""
