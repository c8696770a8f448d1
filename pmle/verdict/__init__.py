"""Say what kind of point a climb ended at. Nothing here knows about models or data.

`findings` has the statuses and their wording, and `regular` the one test for a regular maximum.
`diagnose` examines a point that fails it: `scales` puts the coordinates on a common scale, `edges`
explains a point where a slope is left, and `flat` one where curvature is lacking. `large` does the
same from the Hessian-vector products of `hessian_free`. `sign` detects a negative log-likelihood.
"""
