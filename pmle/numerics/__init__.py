"""Special functions, quadrature and optimisation steps. Nothing here knows about models."""
