"""A story's continuous and shared latents, joined to the integrals of `pmle.latents`.

That package's docstring defines the terms grouping, level, atom, block, unit and chunk.

- `units` joins rows into units, `arranging` orders their levels, and `chunks` packs them.
- `program` computes nested units' log-likelihoods, and `accuracy` chooses the quadrature points.
- For other designs, `sparse` does both. `density` gives it the terms, and `series` those of the
  latents that lie along a column.
- `vector` lays all the latents end to end.
- `posterior` finds the latents' posterior, and `effects` holds the part of it that a fit keeps.
"""
