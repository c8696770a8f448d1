"""Trace a user's Python function to a JAX graph (a jaxpr), and inspect that graph.

Once it is traced, later changes to the function or to its globals cannot affect a fit.

- `traced` makes the graph and separates its constants, so that compiled code can be reused.
- `digest` hashes a graph, to recognise equal ones.
- `reading` finds which columns the function reads, and in which types it should get them.
- `operators` and `overflow` keep boolean and integer columns from giving wrong answers silently.
- `graph` finds which outputs depend on which inputs, and where the function indexes an array.
- `modes` finds which derivatives JAX can take of a graph, and supplies those of a `while_loop`.
- `checks` turns mistakes into errors that name a remedy.
"""
