"""Finite differences for the derivatives that a loss lacks, or that are slow to compile.

- `gradients` gives the Hessian of a loss that has only a gradient, and `values` gives both for one
  with only values. They serve at any point, flat or kinked too, and `base` is their interface.
- `stencils` chooses the steps for `values`, given the roughness that `noise` measures.
- `shortcut` saves compiling an exact Hessian, as long as the point is an easy one.
"""
