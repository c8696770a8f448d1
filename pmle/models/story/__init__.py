"""Generative stories of one row: traced, joined to data, and summed over what is unseen."""
