"""The models with modules whose fits release 0.1.0 wrote into `format_1`. Never change them."""

import equinox as eqx
import jax
import numpy as np
import pytest

import pmle
from pmle import dist

DATA = {"x": np.arange(6.0), "y": np.array([1.2, 1.9, 4.1, 6.8, 11.3, 15.9])}


class Parabola(eqx.Module):
    """Its starts are Python numbers, of which one is whole and two are in a list."""

    base: float
    slopes: list[float]

    def __call__(self, x):
        return self.base + self.slopes[0] * x + self.slopes[1] * x**2


class Line(eqx.Module):
    """0.1 fitted both of these, and now they are left alone."""

    base: int
    slope: jax.Array

    def __call__(self, x):
        return self.base + self.slope * x


def nnx_line():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    net = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    return curve(net, lambda net, x: net(x[None])[0]).fix({"net.bias.value[0]": 0.0})


def curve(net, mean=lambda net, x: net(x)):
    @pmle.story({"net": net})
    def curve(p, row):
        row.draw("y", dist.Normal(mean(p["net"], row["x"]), 1.0))

    return curve


MODELS = {
    "equinox_floats": lambda: curve(Parabola(0, [0.5, 0.1])),
    "equinox_whole": lambda: curve(Line(0, np.array(1))),
    "nnx": nnx_line,
}
