"""Read and edit the graphs that JAX traces, to make them quicker or safer before they compile.

- `jaxprs` reads a graph and cuts it down, and `rewriting` replaces its equations at any depth.
- For speed, `hoisting` moves work out of loops. Within a loop over time, `scalars` splits short
  arrays into their entries, and `lookups` turns indexing into selections.
- For safety, `metering` stops a user's loop that takes too many steps, `callbacks` keeps host
  callbacks in float64, and `lapack` works around a deadlock in older versions of JAX.
"""
