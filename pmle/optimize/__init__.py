"""Maximise an `Objective`. Nothing here knows about models or data.

The loss is minus the log-joint, as a function of the free coordinates z. A *climb* is one run of an
optimiser from one start: it lowers the loss, and so raises the likelihood.

`objective` is the interface, `steps` has the kinds of step, and `driver` is the one loop that takes
them. `trust_region`, `secant` and `nonsmooth` hold the formulas. `rounds` decides when a user's
optax optimiser has finished.
"""
