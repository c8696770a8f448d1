"""Integrate continuous latent variables (random effects) out of a joint density.

The marginal likelihood is the integral of exp(f(u, θ)) over the latents u, where f is the joint
log-density and θ the parameters. As in lme4 and TMB, an inner Newton search finds the mode of f in
u, and Laplace's approximation or adaptive Gauss-Hermite quadrature is applied there. H always means
the negative Hessian of f in u. This package needs only f, and not the story behind it.

- A *grouping* is a partition of the rows, like a grouping factor in lme4. Its *key* is its name.
  It is *finer* than another, or nested in it, if each of its groups lies in one of the other's.
- A *level* is the set of latents that share a grouping, like a level of a multilevel model.
- A *coordinate* is one scalar of a continuous latent, on an unconstrained scale.
- A *finite* latent takes finitely many values, like a mixture's class, and is summed out exactly.
  It is *inside* if that sum comes before the integral over the continuous latents, and *outside* if
  it comes after, because its groups contain theirs.
- An *atom* is a smallest set of rows that is independent of the others given the continuous
  latents. It is one row, unless several rows share a finite latent or pass values on in time.
- A *block* is the set of rows under one integral: a group of the coarsest level in a nested
  design, and a connected set of groups in a crossed one.
- A *unit* is a set of rows that gives one independent term of the log-likelihood. It is one
  block, unless several blocks share a finite latent.
- A *chunk* is a batch of whole units, padded to a fixed shape so that it compiles once.

Start at `joint`, which finds the mode. `factors` factorises H there, and `integrate` applies the
Gauss-Hermite rules of `rules`. `groups` and `design` work out how the groupings nest, and `tree`
sums values between them. After a fit, `covariance` gives the latents' conditional covariance, and
`kinks` checks that f was smooth. Those factorise H only for nested designs. Crossed groupings, and
latents whose prior links them along a *series*, go to the folder `sparse`.
"""
