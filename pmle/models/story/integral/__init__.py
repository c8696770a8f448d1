"""A story's shared and continuous latents, joined to the integrals of `pmle.latents`.

`arranging` orders their groupings, and `chunks` packs whole units. `program` makes each chunk a
`Joint`, and `grouped` chooses and checks the number of quadrature points. `posterior` works out
what the rows say about the latents, and `effects` is that in the form that a fit keeps.
"""
