"""Predictions and marginal means.

- `prediction` is a quantity for the interval methods: a mean in the rows that `grid` lays out.
- `columns` describes the fitted columns, and `nesting` finds those of which each group has its own
  value.
"""
