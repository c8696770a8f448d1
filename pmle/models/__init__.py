"""Models: from a user's function and data to log-likelihood terms."""
