"""Latents that are continuous or shared by a group: integrating them out, and their effects."""
