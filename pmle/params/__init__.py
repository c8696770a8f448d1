"""Parameter declarations, and the map between named values and one unconstrained vector."""
