"""Turn the user's data, from any table or array library, into checked NumPy columns.

- `dataset` gives the columns by name, `column` converts each, and `stream` reads them from disk.
- `nesting` names the columns of nested dicts, and `stand_in` has those that JAX is tracing.
- `labels` matches the labels of levels and groups, and `text` is a text column as a model sees it.
- `pairing` aligns pandas indexes, and `binding` holds the options on weights and missing rows.
- `folding` merges repeated rows into weights, and `crossing` several groupings into one.
- `checksums` notices edits to the user's arrays, and `digest` tells whether two fits share data.
"""
