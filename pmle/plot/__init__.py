"""Pictures of fits, with matplotlib (the extra `plot`). Each takes `ax=` and returns the Axes.

`likelihood` draws the objective and the intervals. `checks` holds a fit against its data.
`canvas` prepares the Axes.
"""

from pmle.plot.checks import density, qq
from pmle.plot.likelihood import contour, estimates, profile, trace

__all__ = ["contour", "density", "estimates", "profile", "qq", "trace"]
