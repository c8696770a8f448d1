"""From a user's function and a table to a `Problem` that `pmle.fitting` can solve.

`model` is what the user holds, and `definition` is what lies behind it. There are two kinds:
`log_joint`, and the folder `story`. Either is traced (`tracing`, `traces`) into a `program`, and
`bind` joins that to checked rows as a `problem`. `explain` says why an objective is not finite.
`identity` and `probing` let a saved fit recognise its model.
"""
