"""Choose the quickest way to a small model's derivatives on a CPU, with compiling counted in."""

from pmle.models.program import Program

_CHEAP_WORK = 1e5
"""In operations. A Hessian below this takes no longer than the call itself."""
_LONG_LOOP_WORK = 3e4
"""In operations. Beyond this, a loop over a sequence has its Hessian sooner from gradients."""
_CHEAP_BESIDE_COMPILING = 1e8
"""In operations. Below this, all of a fit's Hessians cost less than compiling an integral again."""
_DIFFERENCED_CELLS = 100_000
"""On more numbers than this, the extra gradients take as long as compiling the Hessian does."""


def prefer_differences(program: Program, cells: int, size: int) -> bool:
    """Whether differencing the gradient is quicker than compiling second derivatives."""
    if program.mixes or program.may_mix:
        # A mixture is recognised from exact curvatures, and its many starts repay compiling them.
        return False
    if program.loops and _work(cells, size) >= _LONG_LOOP_WORK:
        return True
    return _compiling_dominates(program, cells, size) and cells < _DIFFERENCED_CELLS


def are_cheap(program: Program, cells: int, size: int) -> bool:
    """Whether to take even the gradient from the Hessian's code, which saves compiling another."""
    if prefer_differences(program, cells, size):
        return False
    if _work(cells, size) < _CHEAP_WORK:
        return True
    return _compiling_dominates(program, cells, size) and not program.wide


def _work(cells: int, size: int) -> int:
    """About how many operations a Hessian in `size` coordinates takes, on so many numbers."""
    return (cells + size) * size


def _compiling_dominates(program: Program, cells: int, size: int) -> bool:
    return program.slow_to_compile and _work(cells, size) * program.effort < _CHEAP_BESIDE_COMPILING
