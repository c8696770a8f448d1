"""Integrate continuous latents out of a joint density. Nothing here knows of stories.

`groups` and `design` say which rows share which latents, and `tree` moves values among those
groupings. `joint` finds the latents' mode by Newton's method, with the block elimination of
`factors`. `integrate` then applies Laplace's approximation or a Gauss-Hermite rule from `rules`.
`kinks` checks that the density is smooth, and `covariance` gives the posterior's spread.
"""
