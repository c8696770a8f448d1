"""Functions of a fit: intervals, tests, comparison, conjugacy."""
