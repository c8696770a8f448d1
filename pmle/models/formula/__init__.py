"""Linear predictors, written as formulas in the syntax of R and lme4.

- `linear` is the declaration that the user writes.
- `syntax` parses a formula's text, and `terms` expands it into terms, offsets and random effects.
- `functions` evaluates the expression of one variable, such as `log(x)`. `bases` has the functions
  that learn from the data, such as `poly` and `bs`, and `smooths` has those of `s`.
- `design` is a formula joined to what it has learnt. It names the parameters and computes the
  predictor from the raw columns, inside the model's graph. `contrasts` gives its terms' columns.
- `learning` makes a design from data, and `aliasing` finds the columns that earlier ones explain.
"""
