"""Tables in, checked columns out."""
