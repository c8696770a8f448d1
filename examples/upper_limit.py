"""Search for a narrow line over a falling background, and limit its yield. Simulated data."""

import jax.numpy as jnp

import pmle
from pmle import dist

LOW, HIGH = 100.0, 160.0
params = {
    "signal": pmle.positive(),
    "background": pmle.positive(),
    "index": pmle.real(),
    "width": pmle.positive(prior=dist.Normal(2.0, 0.2)),  # measured elsewhere: 2.0 +- 0.2
}


@pmle.story(params, expected_rows=lambda p: p["signal"] + p["background"])
def spectrum(p, row):
    line = dist.Normal(125.0, p["width"])
    falling = dist.Normalized(lambda mass: -p["index"] * jnp.log(mass), LOW, HIGH)
    yields = jnp.array([p["signal"], p["background"]])
    row.draw("mass", dist.Mixture(yields / yields.sum(), [line, falling]))


events = spectrum.sample({"signal": 15, "background": 1000, "index": 4, "width": 2})
fit = pmle.fit(spectrum, events)
print(fit, end="\n\n")

limit = pmle.profile(fit, "signal", side="upper", grid=[0, 10, 20, 30, 40, 50])
print(limit, end="\n\n")
for signal, drop in zip(*limit.curves["signal"], strict=True):
    print(f"signal {signal:2.0f}: -2 log(likelihood ratio) = {2 * drop:.2f}")
