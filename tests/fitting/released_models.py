"""The models and data behind the files that release 0.1.0 wrote into `format_1`.

Those files were written once. They must open in every later release, so never change this module's
models or data, and never write the files again.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax

import pmle
from pmle import dist


class Case(NamedTuple):
    model: pmle.Model
    data: dict
    predicted: str | None = None
    """The variable whose prediction for the rows `new` is recorded."""
    new: dict | None = None


@pmle.log_joint({"base": pmle.real("arm"), "slope": pmle.real(prior=dist.Normal(0, 5))})
def dose_response(p, data):
    log_rate = p["base"][data.code("arm")] + p["slope"] * data["dose"]
    return dist.Poisson(log_rate=log_rate).log_prob(data["events"])


@pmle.story({"faces": pmle.simplex("face")})
def die(p, row):
    row.draw("face", dist.Categorical(p["faces"]))


@pmle.story({"shape": pmle.positive(), "base": pmle.real(), "treated": pmle.real()})
def survival(p, row):
    scale = jnp.exp(p["base"] + p["treated"] * row["treated"])
    row.draw("days", dist.Weibull(p["shape"], scale), right_censored=~row["died"])


@pmle.story({"mean": pmle.real(), "sd": pmle.positive(3)})
def crossed(p, row):
    plate = row.latent("u", dist.Normal(0.0, p["sd"][0]), per="plate")
    sample = row.latent("v", dist.Normal(0.0, p["sd"][1]), per="sample")
    row.draw("y", dist.Normal(p["mean"] + plate + sample, p["sd"][2]))


@pmle.story({"occupied": pmle.unit_interval(), "seen": pmle.unit_interval()})
def occupancy(p, row):
    there = row.latent("there", dist.Bernoulli(p["occupied"]), per="site")
    row.draw("found", dist.Bernoulli(there * p["seen"]))


@pmle.story(
    {"base": pmle.real(init=0.5), "slope": pmle.real(init=1e-3), "seen": pmle.unit_interval()}
)
def abundance(p, row):
    birds = dist.Poisson(log_rate=p["base"] + p["slope"] * row["metres"])
    count = row.latent("count", dist.Truncated(birds, high=20))
    row.draw("visits", dist.Binomial(count, p["seen"]))


def cases():
    # RandomState's streams are frozen across NumPy's releases, and Generator's are not.
    rng = np.random.RandomState(0)
    treated, days = np.arange(40) % 2, 10 * rng.weibull(1.5, 40)
    plate, sample = np.divmod(np.arange(30), 5)
    y = 2 * rng.randn(6)[plate] + 2 * rng.randn(5)[sample] + rng.randn(30)
    site, metres = np.arange(80) // 4, np.linspace(100, 900, 40)
    found = (rng.rand(20) < 0.6)[site] & (rng.rand(80) < 0.6)
    visits = rng.binomial(rng.poisson(np.exp(0.5 + metres / 1000))[:, None], 0.6, (40, 3))
    trial = {"arm": list("aaabbb"), "dose": [1, 2, 3, 1, 2, 3], "events": [2, 5, 9, 1, 1, 4]}
    followed = {"days": np.minimum(days, 12), "died": days < 12, "treated": treated}
    return {
        "log_joint": Case(dose_response, trial),
        "simplex": Case(die, {"face": list("aabcccdd")}),
        "covariance": Case(pmle.iid(dist.MultivariateNormal), {"x": rng.randn(20, 2).cumsum(1)}),
        "censored": Case(survival, followed, "days", {"treated": [0, 1]}),
        "crossed": Case(
            crossed,
            {"plate": plate, "sample": sample, "y": y},
            "y",
            {"plate": [0, 9], "sample": [1, 2]},
        ),
        "finite": Case(occupancy, {"site": site, "found": found}, "found", {"site": [0, 1, 99]}),
        "truncated": Case(abundance, {"metres": metres, "visits": visits}),
    }


CHECKPOINTS = {"newton": {}, "adam": {"optimizer": optax.adam(0.05), "init": {"slope": 0.4}}}
"""The options of two fits of `dose_response`, which were cut off after `STEPS_DONE` steps."""
STEPS_DONE = {"newton": 2, "adam": 40}
