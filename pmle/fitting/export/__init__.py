"""Hand a model on to the user's own JAX code.

- `density` is a fit's log-density, for a sampler.
- `maximum` is `pmle.maximize`. It takes the one `climb`, in `turns` if it is under `vmap`.
  A model that JAX cannot trace goes to `hosted`.
"""
