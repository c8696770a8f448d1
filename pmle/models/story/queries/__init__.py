"""Questions to a story at given parameter values.

- `sampling` draws new rows, and `diagram` draws the graphical model.
- `query` prepares the rows that a posterior is asked about, `summaries` computes each row's
  probabilities, moments and quantiles, and `posterior` presents those to the user.
- `means` computes a mean from only the columns that it reads, and `predicted` makes the means of
  some rows a function of the parameters.
"""
