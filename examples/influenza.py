"""How fast did influenza spread through a boarding school? An SIR epidemic, solved by diffrax.

The counts are the boys in bed, of 763, from 22 January to 4 February 1978. They are from "Influenza
in a boarding school", British Medical Journal (1978) 1:587, as `influenza_england_1978_school` in
the R package outbreaks has them.
"""

import diffrax
import jax.numpy as jnp
import numpy as np

import pmle
from pmle import dist

BOYS = 763
outbreak = {
    "day": np.arange(1.0, 15.0),
    "in_bed": [3, 8, 26, 76, 225, 298, 258, 233, 189, 128, 68, 29, 14, 4],
}


def change(day, state, p):
    susceptible, infected = state
    infections = p["beta"] * susceptible * infected / BOYS
    return jnp.stack([-infections, infections - p["gamma"] * infected])


@pmle.log_joint({"beta": pmle.positive(), "gamma": pmle.positive(), "size": pmle.positive()})
def epidemic(p, data):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(change),
        diffrax.Tsit5(),
        t0=0.0,
        t1=data["day"][-1],
        dt0=0.1,
        y0=jnp.array([BOYS - 1.0, 1.0]),
        args=p,
        saveat=diffrax.SaveAt(ts=data["day"]),
        stepsize_controller=diffrax.PIDController(rtol=1e-9, atol=1e-9),
    )
    return dist.NegativeBinomial(solution.ys[:, 1], p["size"]).log_prob(data["in_bed"])


fit = pmle.fit(epidemic, outbreak, init={"beta": 2.0, "gamma": 0.5, "size": 5.0})
print(fit, end="\n\n\n")
print(pmle.profile(fit, lambda p: {"R0": p["beta"] / p["gamma"], "days ill": 1 / p["gamma"]}))
