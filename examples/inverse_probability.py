"""Two problems of MacKay's Information Theory, Inference, and Learning Algorithms, chapter 2."""

import jax.numpy as jnp
import numpy as np

import pmle
from pmle import dist


@pmle.story({})
def screening(p, row):
    ill = row.latent("ill", dist.Bernoulli(0.01))
    row.draw("positive", dist.Bernoulli(jnp.where(ill, 0.95, 0.05)))


@pmle.story({})
def urns(p, row):
    urn = row.latent("urn", dist.Categorical(np.full(11, 1 / 11)))  # urn u has u black balls of 10
    row.draw("black", dist.Binomial(10, urn / 10))
    row.draw("next", dist.Bernoulli(urn / 10))


after_test = screening.joint({}, "ill", given={"positive": 1})
after_draws = urns.joint({}, "urn", given={"black": 3})
print("After a positive test:", after_test, sep="\n")
print("\nAfter 3 black balls in 10 draws:", after_draws, sep="\n")
print(f"\nThe next is black with probability {urns.predict({}, 'next', {'black': [3]})[0]:.4f}")
