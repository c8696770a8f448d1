"""Find promising starts: draw many on the data's scales, and thin them out in a few cheap steps.

- `rounds` decides how many to draw and when to stop. Start there.
- `draws` guesses values for parameters whose meaning is unknown, with the help of `spectrum`.
- `roles` finds the coordinates that can be solved for, and those that only set a spread.
- `population` moves many points downhill at once.
"""
