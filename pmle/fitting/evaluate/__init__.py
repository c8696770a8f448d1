"""Turn a `Problem` into the `Objective` that the optimiser and the verdict see.

`losses` has the loss and its derivatives as JAX code. `objective` calls that code from the host,
wherever the rows are, and `sharding` spreads it over devices. `marginal` takes the place of
`losses` where the latents need sparse matrices. `lacking` chooses finite differences for any
derivatives that JAX cannot take, and `hessians` where they are only quicker. `budgets` limits the
steps of the model's loops.

For REML, `integrated` picks the parameters to integrate out, `restricted` makes the loss, and
`conditional` holds what it gives for errors and degrees of freedom. `smoothed` integrates the
curves of smooths out in the same way.
"""
