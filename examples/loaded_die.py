"""Is this die loaded? Nine rolls, fitted by the default optimiser and by plain gradient ascent."""

import optax

import pmle
from pmle import dist


@pmle.story({"face": pmle.simplex("roll")}, levels={"roll": range(1, 7)})
def die(p, row):
    row.draw("roll", dist.Categorical(p["face"]))


rolls = [1, 4, 1, 2, 4, 3, 4, 5, 6]
fit = pmle.fit(die, rolls)
print(fit, end="\n\n")
ascent = pmle.fit(die, rolls, optimizer=optax.sgd(0.1))
print(f"Gradient ascent takes {ascent.steps} steps to {ascent.params['face'].round(4)}\n")
test = pmle.lr_test(pmle.fit(die.fix({"face": 1 / 6}), rolls), fit)
print(test)
