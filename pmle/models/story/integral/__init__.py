"""A story's shared and continuous latents, joined to the integrals of `pmle.latents`.

`grouped` joins rows into units, `arranging` orders their groupings, and `chunks` packs them.
`program` makes each chunk a `Joint`, and `accuracy` chooses the quadrature points. `posterior`
works out what the rows say about the latents, and `effects` is that in the form a fit keeps.
"""
