"""Checks of a finished search, for what the shape of the likelihood cannot show.

- `inputs` remarks on doubtful weights, similar labels, aliased columns and lost digits.
- `roughness` says what noise in a user's solver or integral means for the verdict.
- `normalizers` checks the constants of `Normalized` densities.
"""
