"""The posterior of a normal's mean and sd from eight values, by BlackJAX's NUTS from a fit."""

import blackjax
import jax
import numpy as np

import pmle
from pmle import dist

values = np.array([9.1, 10.4, 8.7, 11.2, 9.9, 10.8, 9.5, 12.0])


@pmle.story({"mean": pmle.real(), "variance": pmle.positive(prior=dist.InverseGamma(2.0, 1.0))})
def measurement(p, row):
    row.draw("value", dist.Normal(p["mean"], p["variance"] ** 0.5))


fit = pmle.fit(measurement, {"value": values})

with jax.enable_x64():
    density = fit.log_density()
    nuts = blackjax.nuts(density, step_size=0.5, inverse_mass_matrix=density.cov)
    _, (states, steps) = blackjax.util.run_inference_algorithm(
        jax.random.key(0), nuts, num_steps=8000, initial_position=density.mode
    )
    draws = density.params(np.asarray(states.position))

print(fit)
print(f"\nPosterior, from 8,000 draws of which {np.sum(steps.is_divergent.tolist())} diverged")
for name, drawn in draws.items():
    low, high = np.quantile(drawn, [0.025, 0.975])
    print(f"{name:>8}: mean {drawn.mean():.2f}, 95% from {low:.2f} to {high:.2f}")
