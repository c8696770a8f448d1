"""pmle's files.

`archive` is the container, and `saving` and `loading` are the schema of a fit within it.
`checkpoint` records a search so that it can be resumed, and `subject` says which search that is.
"""
