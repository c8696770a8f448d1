"""Search from start values for the best maximum of one problem's likelihood.

- `options` holds the arguments of `fit` that bear on the search, and the default budgets.
- `search` suits the search to the size of the model and the data. Start there.
- `multistart` decides which starts to climb from.
- `climbing` makes one climb, with the cheapest steps that suit the model.
- `first_point` gives the first start, and `starts` another if the loss is not finite there.
- `scatter` finds the most promising of many random starts, and `mixtures` draws starts for a model
  with interchangeable components.
- `choice` gets the verdict on each climb's end, and picks the one to report. `rivals` describes
  the others.
- `large` climbs without forming the Hessian, after the steps of `em` where those help.
- `minibatch` is the stepper for `batch_size=`.
"""
