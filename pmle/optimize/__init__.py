"""Maximise a likelihood, given as an `Objective`. Nothing here knows about models or data.

The *loss* is minus the log-joint, in nats, as a function of the free coordinates z. A *climb* is
one run of an optimiser from one start: it lowers the loss, and so raises the likelihood.

- `objective` is the interface to the loss and its derivatives.
- `differences` stands in for the derivatives that a loss lacks, or that are slow to compile.
- `driver` is the one loop that takes steps, and `steps` has the kinds of step that it can take.
- `trust_region` and `secant` hold the formulas for Newton and BFGS steps.
- `rounds` decides when a user's optax optimiser has finished.
- `valley` follows a narrow, curved valley in long strides.
- `nonsmooth` minimises a function with kinks, for the verdict.
- `progress` is the progress bar.
"""
