"""Search from start values for the best maximum of one problem's likelihood.

- `options` holds the arguments of `fit` that bear on the search, and the default budgets.
- `multistart` decides how many climbs to make and of what kind, and runs them. Start there.
- `first_point` gives the first start. `starts` draws random ones, and `mixtures` draws those for a
  model with interchangeable components.
- `choice` gets the verdict on each climb's end, and picks the one to report.
- `large` climbs without forming the Hessian, after the steps of `em` where those help.
- `minibatch` is the stepper for `batch_size=`.
"""
