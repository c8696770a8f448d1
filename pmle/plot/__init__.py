"""Pictures of fits, with matplotlib (the extra `plot`). Each takes `ax=` and returns the Axes.

`likelihood` draws the objective and the intervals. `checks` holds a fit's distribution against its
data, and `curves` its mean and its residuals against a column. `canvas` prepares the Axes.
"""

from pmle.plot.checks import density, qq
from pmle.plot.curves import curve, residuals
from pmle.plot.likelihood import contour, estimates, profile, trace

__all__ = ["contour", "curve", "density", "estimates", "profile", "qq", "residuals", "trace"]
