"""A coin's posterior after 0, 10, 30 and 50 flips (simulated), beside its MLE and MAP."""

import numpy as np

import pmle
from pmle import dist

flips = np.random.default_rng(4).random(50) < 0.3
prior = dist.Beta(2, 2)


def coin(p, flips):
    return dist.Bernoulli(p["heads"]).log_prob(flips)


plain = pmle.log_joint({"heads": pmle.unit_interval()})(coin)
with_prior = pmle.log_joint({"heads": pmle.unit_interval(prior=prior)})(coin)

print("flips  heads    MLE    MAP   mean   95% credible   posterior")
for n in (0, 10, 30, 50):
    posterior = pmle.conjugate(prior, dist.Bernoulli, flips[:n]).posterior
    low, high = posterior.quantile([0.025, 0.975])
    # With no flips there is no likelihood to maximise, and the MAP is the prior's mode.
    mle = f"{pmle.fit(plain, flips[:n]).params['heads']:.3f}" if n else "-"
    mode = pmle.fit(with_prior, flips[:n]).params["heads"] if n else prior.mode()
    print(
        f"{n:5}  {flips[:n].sum():5}  {mle:>5}  {mode:.3f}  {posterior.mean():.3f}   "
        f"{low:.3f}-{high:.3f}    {posterior}"
    )
