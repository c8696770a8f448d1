import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

from pmle.numerics.compiling import jit

OVERLAPPING = """
import os
os.environ["PJRT_NPROC"] = "2"
import jax.numpy as jnp, numpy as np
from pmle.numerics.compiling import jit

def inverses(a):
    return sum(jnp.linalg.inv(jnp.linalg.cholesky(jnp.exp(a / k) + a)).sum() for k in range(5, 11))

compiled, a = jit(inverses), np.tile(np.eye(6, dtype="f4"), (5_000, 1, 1))
print(len({float(compiled(a)) for _ in range(6)}))
"""


def test_overlapping_batches_of_matrices_do_not_hang():
    done = subprocess.run(
        [sys.executable, "-c", OVERLAPPING], capture_output=True, text=True, timeout=300, check=True
    )
    assert done.stdout.strip() == "1"


def test_batches_of_matrices_keep_their_values():
    a = np.random.default_rng(0).standard_normal((7, 31, 5, 5))
    a = a @ a.mT + np.eye(5)

    def several(a):
        looped = jax.lax.fori_loop(0, 2, lambda _, matrix: jnp.linalg.inv(matrix), a)
        chosen = jax.lax.cond(a.sum() > 0, jnp.linalg.cholesky, jnp.zeros_like, a)
        return looped, chosen, jnp.linalg.eigvalsh(a), jax.grad(log_volume)(a)

    def log_volume(a):
        return jnp.linalg.slogdet(a)[1].sum()

    with jax.enable_x64():
        found = jit(several)(a)
    truth = a, np.linalg.cholesky(a), np.linalg.eigvalsh(a), np.linalg.inv(a)
    for result, expected in zip(found, truth, strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-11)
