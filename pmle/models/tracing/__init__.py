"""From a user's Python function to a graph that no later change to that function can reach.

`traced` makes the graph, with its constants apart, and `digest` tells equal graphs. `reading`
finds which columns the function reads. `operators` and `overflow` keep a column's type from
changing the answer. `graph` finds what depends on what, and `checks` words the errors.
"""
