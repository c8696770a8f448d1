"""What can be learnt from a finished fit: intervals, tests and comparisons.

`wald`, `profile` and `bootstrap` each give intervals for a `quantity`, as a table of `estimates`.
`comparison`, `evidence` and `validation` weigh one model against another. Whatever refits builds a
new `Problem` and hands it to `fitting.solve`. `conjugacy` alone is exact and needs no fit.
"""
