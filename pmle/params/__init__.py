"""Parameter declarations, and the map between named values and one unconstrained vector.

- `declarations` holds what a user writes, such as `positive()` or `simplex(3)`.
- `trees` names the leaves of nested parameters, and `modules` admits those of Equinox and Flax.
- `transforms` maps unconstrained coordinates onto the range of one declaration.
- `layout` joins the transforms of a whole model, and handles names, start and fixed values.
"""
