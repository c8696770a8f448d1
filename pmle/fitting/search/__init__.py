"""From start values to the best maximum of one objective.

`climbs` decides how many climbs to make, and of what kind. They begin where `first_point`, `starts`
and `mixtures` say, and `choice` picks among their ends. `large` climbs without a Hessian, after
`em` where that helps. `minibatch` is the stepper for `batch_size=`.
"""
