"""Say what kind of point a climb ended at. Nothing here knows about models or data.

- `findings` has the statuses, their causes and their messages.
- `regular` is the test for a regular maximum, which most fits pass.
- `diagnose` examines a point that fails it, in the units that `scales` measures.
- `collapse`, `support` and `kinks` each give one reason why a gradient may not vanish.
- `ridge` recognises a curved ridge to infinity, and `steps` a change point.
- `flat` explains a point where the gradient vanishes but some direction lacks curvature.
- `large` gives the verdict without forming the Hessian, from the products of `hessian_free`.
- `values` holds a regular maximum against the loss's values, where derivatives may be wrong.
- `sign` detects a negative log-likelihood that was given by mistake.

A *coordinate* is an entry of z, and a *scalar* is an entry of the user's parameters. Findings name
scalars. A scalar's *link* is its value on an unconstrained scale, such as its log or logit.
"""
