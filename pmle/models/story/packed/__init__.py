"""Turn a table into the padded arrays that a story's program reads.

- `inputs` plans which variables to marginalise. It reads each row's cells with `cells`, the rows
  that share a latent with `sharing`, and the columns that latents lie along with `times`.
- `packing` holds the rows in the pieces that `chunking` cuts. `sufficient` and `pooling` shorten
  them.
"""
