"""Turn the user's data, from any table or array library, into checked NumPy columns.

`dataset` gives the columns by name, and `stream` reads them from disk in blocks of rows. The other
modules handle labels and text, pandas indexes, weights, repeated rows and data fingerprints.
"""
