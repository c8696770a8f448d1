"""Do households stay with a brand of yogurt? The purchases are described in data/README.md.

Loyalty is a fading average of a household's earlier choices, as in Guadagni and Little (1983).
"""

from pathlib import Path

import jax.numpy as jnp
import numpy as np

import pmle
from pmle import dist

BRANDS = ["dannon", "hiland", "weight", "yoplait"]
path = Path(__file__).parent / "data/yogurt.csv"
purchases = np.genfromtxt(path, delimiter=",", names=True, dtype=None, encoding="utf-8")


@pmle.story(
    {
        "appeal": pmle.real("brand"),
        "price": pmle.real(),
        "loyalty": pmle.real(),
        "memory": pmle.unit_interval(),
    },
    sequence="household",
    levels={"brand": BRANDS},
)
def shopper(p, row):
    habit = row.previous("habit", jnp.full(4, 0.25))
    utility = p["appeal"] + p["price"] * row[BRANDS] + p["loyalty"] * habit
    row.draw("brand", dist.Categorical(logits=utility))
    row.carry("habit", (p["memory"] * habit).at[row.code("brand")].add(1 - p["memory"]))


fit = pmle.fit(shopper.fix({"appeal[dannon]": 0.0}), purchases, starts=1)
print(fit, end="\n\n\n")
right = fit.predict("brand", purchases) == purchases["brand"]
print(f"Prices and earlier purchases foretell {right.mean():.0%} of the choices.\n")

# Every household sees the usual prices three more times, but for one sale of Yoplait.
usual = {brand: np.full(3, np.median(purchases[brand])) for brand in BRANDS}
sale = usual | {"yoplait": usual["yoplait"] * [0.5, 1, 1]}
for label, prices in {"at the usual prices": usual, "after one sale": sale}.items():
    shares = fit.forecast("brand", prices).probs.reshape(-1, 3, 4).mean(axis=0)
    print(f"Yoplait's share of the next three purchases {label}: {shares[:, 3].round(2)}")
