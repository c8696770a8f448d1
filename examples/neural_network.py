"""A small neural network's 673 weights, with weight decay as a prior. The data are simulated."""

import jax.numpy as jnp
import numpy as np

import pmle
from pmle import dist

rng = np.random.default_rng(0)
x = rng.normal(size=(400, 12))
y = np.sin(x[:, 0]) + 0.5 * x[:, 1] * x[:, 2] + rng.normal(0, 0.3, 400)

# Plain arrays are real parameters that start at these values.
net = [
    {"w": rng.normal(0, 0.3, (12, 48)), "b": np.zeros(48)},
    {"w": rng.normal(0, 0.3, 48), "b": 0.0},
]


def predict(layers, x):
    hidden, output = layers
    return jnp.tanh(x @ hidden["w"] + hidden["b"]) @ output["w"] + output["b"]


def weight_decay(p):
    return sum(dist.Normal(0, 0.3).log_prob(w).sum() for layer in p["net"] for w in layer.values())


@pmle.log_joint({"net": net}, log_prior=weight_decay)
def network(p, data):
    return dist.Normal(predict(p["net"], data["x"]), 0.3).log_prob(data["y"])


fit = pmle.fit(network, {"x": x, "y": y})
print(f"{fit.n_params} weights, {fit.steps} steps, status {fit.status}")
print(f"residual sd {np.std(y - predict(fit.params['net'], x)):.3f}, against {y.std():.3f} in y")
