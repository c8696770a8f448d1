"""Weigh one model against another.

- `comparison` has the likelihood-ratio test and the table of AIC and BIC. `same_data` refuses fits
  to different data.
- `evidence` approximates the marginal likelihood, and `validation` cross-validates.
"""
