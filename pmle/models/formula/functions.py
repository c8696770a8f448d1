"""The fixed set of functions that a formula may call, and the value of a variable's expression.

One evaluator serves for NumPy, on rows in memory, and for JAX, inside a model's graph. Each value
is an array of floats whose last axis holds its columns. A truth value is 0 or 1.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import numpy as np

from pmle.data.labels import Label, positions
from pmle.errors import DataError, ModelError, listing, nearest, suggestion
from pmle.models.formula import bases, smooths
from pmle.models.formula.bases import Basis, State
from pmle.models.formula.syntax import Call, Constant, Expression, Name, walk
from pmle.numerics.arrays import EitherArray

_SAME_IN_NUMPY = "log log2 log10 log1p exp expm1 sqrt abs sign floor round sin cos tan tanh"
_CONDITIONS = {
    ("==", 2): "equal",
    ("!=", 2): "not_equal",
    ("<", 2): "less",
    ("<=", 2): "less_equal",
    (">", 2): "greater",
    (">=", 2): "greater_equal",
    ("&", 2): "logical_and",
    ("|", 2): "logical_or",
    ("!", 1): "logical_not",
}
_ELEMENTWISE = {
    **{(name, 1): name for name in _SAME_IN_NUMPY.split()},
    **dict.fromkeys([("(", 1), ("I", 1), ("as.numeric", 1)], "positive"),
    ("ceiling", 1): "ceil",
    ("pmin", 2): "minimum",
    ("pmax", 2): "maximum",
    ("ifelse", 3): "where",
    ("-", 1): "negative",
    ("-", 2): "subtract",
    ("*", 2): "multiply",
    ("/", 2): "divide",
    ("^", 2): "power",
    ("%%", 2): "mod",
    ("%/%", 2): "floor_divide",
    **_CONDITIONS,
}
"""For a function and its number of arguments, its name in NumPy."""
BASES: dict[str, Callable[..., Basis]] = {
    "scale": bases.Scale,
    "poly": bases.Polynomial,
    "bs": bases.BSpline,
    "ns": bases.NaturalSpline,
    "s": smooths.part,
}
"""The functions that learn from the data."""
_FACTORS = ("factor", "as.factor", "C")
_FUNCTIONS = sorted(
    {*(name for name, _ in _ELEMENTWISE if name[0].isalpha()), *BASES, *_FACTORS}
    | {"relevel", "offset"}
)
CONSTANTS = {"pi": math.pi}
"""Names that stand for numbers within an expression, unless the data have such a column."""

Setting = float | str | tuple["Setting", ...]
"""The value of an argument that does not depend on the data, such as a degree or some knots."""


class Factor(NamedTuple):
    """A variable that says to read a column as levels, perhaps with another one as the baseline."""

    column: str
    baseline: Setting | None = None


def as_factor(variable: Expression) -> Factor | None:
    """The meaning of `factor(column)` or `relevel(column, ref)`. Any other variable gives None."""
    match variable:
        case Call(function, (Name(column),), ()) if function in _FACTORS:
            return Factor(column)
        case Call("relevel", (inner, ref), ()) | Call("relevel", (inner,), (("ref", ref),)):
            factor = Factor(inner.name) if isinstance(inner, Name) else as_factor(inner)
            return factor and factor._replace(baseline=_setting(ref))
    return None


def as_condition(variable: Expression) -> Expression | None:
    """The condition that a variable is, such as `I(x > 3)`, if it is one."""
    match variable:
        case Call(function, (inner,), ()) if function in ("(", "I", *_FACTORS):
            return as_condition(inner)
        case Call(function, arguments) if function == "%in%" or (
            (function, len(arguments)) in _CONDITIONS
        ):
            return variable
    return None


def _setting(expression: Expression) -> Setting:
    match expression:
        case Constant(_, "TRUE" | "FALSE" as text) | Name("T" | "F" as text):
            return text.startswith("T")
        case Constant(value):
            return value
        case Call("c", arguments, ()):
            return tuple(map(_setting, arguments))
        case Name(name) if name in CONSTANTS:
            return CONSTANTS[name]
        case Call(function, arguments, ()) if (function, len(arguments)) in _ELEMENTWISE:
            numbers = list(map(_setting, arguments))
            if all(isinstance(number, float) for number in numbers):
                with np.errstate(all="ignore"):
                    return float(getattr(np, _ELEMENTWISE[function, len(numbers)])(*numbers))
    raise ModelError(f"{expression} must be a number, a label in quotes, or c() of those")


@functools.lru_cache(256)
def basis_of(call: Call) -> Basis:
    """The basis that a call such as `poly(x, 2)` asks for."""
    kind = BASES[call.function]
    try:
        settings = [_setting(argument) for argument in call.arguments[1:]]
        named = {name.replace(".", "_"): _setting(value) for name, value in call.keywords}
        inspect.signature(kind).bind(*settings, **named)
        return kind(*settings, **named)
    except ModelError as error:
        raise ModelError(f"{call} is wrong: {error}") from None
    except TypeError:
        names = ", ".join(inspect.signature(kind).parameters).replace("_", ".")
        raise ModelError(f"{call} does not match {call.function}(x, {names})") from None


def _label_test(expression: Expression) -> tuple[str, tuple[Setting, ...]] | None:
    """The column and the labels of a test such as `arm == "placebo"`, if it is one."""
    match expression:
        case Call("==" | "!=", (Name(column), Constant(str(label)))):
            return column, (label,)
        case Call("%in%", (Name(column), Call("c", (Constant(str()), *_)) as labels)):
            return column, tuple(map(_setting, labels.arguments))
    return None


def _operands(call: Call) -> Sequence[Expression]:
    """The arguments of a call that are computed from the data. Raises for an unknown call."""
    function, arguments = call.function, call.arguments
    match call:
        case Call(_, (x, *_)) if function in BASES:
            basis_of(call)
            return [x]
        case Call("%in%", (x, Call("c", (_, *_) as values, ()))):
            return [x, *values]
        case Call(_, _, ()) if function == "+" or (function, len(arguments)) in _ELEMENTWISE:
            return arguments
    if function in (*_FACTORS, "relevel"):
        raise ModelError(
            f'{call} must be a variable of its own, written factor(x) or relevel(x, "baseline") '
            "for a column x. Give any other order of levels to the model, with levels=."
        )
    if function in _FUNCTIONS or not function[0].isalpha():
        raise ModelError(f"{call} has the wrong arguments for {function}")
    near = nearest(function.removeprefix("np."), _FUNCTIONS)
    hint = f"Did you mean {near}? " if near else ""
    raise ModelError(
        f"{call} calls {function}, which a formula cannot. {hint}Its functions are "
        f"{listing(_FUNCTIONS, len(_FUNCTIONS))}. Compute anything else as a column of the data."
    )


def reads(expression: Expression) -> Iterator[tuple[str, bool]]:
    """Each name that an expression reads, and whether it takes it as labels, not as numbers."""
    if test := _label_test(expression):
        yield test[0], True
    elif isinstance(expression, Name):
        yield expression.name, False
    elif isinstance(expression, Call):
        for operand in _operands(expression):
            yield from reads(operand)
    elif isinstance(expression.value, str):
        raise ModelError(
            f"the label {expression} can only follow a column, as in I(arm == {expression}). A "
            f"column's name goes in backticks: `{expression.value}`"
        )


def check(expression: Expression, *, as_variable: bool = False) -> None:
    """Raise unless an expression can be computed. A variable of a term may also be a factor."""
    for smooth in (
        one for one in walk(expression) if isinstance(one, Call) and one.function == "s"
    ):
        raise ModelError(
            f"the smooth {smooth} can only be added, as a term of its own. For a curve at each "
            "level of a factor, or a coefficient that varies, write s(x, by=column)."
        )
    if as_variable and as_factor(expression):
        return
    if not list(reads(as_condition(expression) or expression)) and as_variable:
        raise ModelError(f"{expression} is not a term, since it reads no column")


def position(column: str, label: Setting, levels: Sequence[Label]) -> int:
    """The place of a label that a formula names among a column's levels."""
    known = {str(level): k for k, level in enumerate(levels)} | positions(levels)
    if label not in known:
        raise DataError(f"{column!r} has no level {label!r}. {suggestion(label, levels)}")
    return known[label]


@dataclass(frozen=True)
class Source:
    """The columns of one row or of many, as arrays of the module `xp`."""

    xp: ModuleType
    numbers: Callable[[str], EitherArray]
    codes: Callable[[str], EitherArray]
    """Each value's position among its column's levels."""


@dataclass(frozen=True)
class Knowledge:
    """What a formula has learnt about its columns, and needs in order to read any rows."""

    levels: Mapping[str, tuple[Label, ...]]
    """The levels of the columns that it reads as labels."""
    categorical: tuple[str, ...]
    """Those that are factors wherever a term names them, with no need for `factor()`."""
    elements: Mapping[str, tuple[object, ...]]
    """For each column that it reads as numbers, the labels of its second axis, if it has one."""
    states: Mapping[str, State]
    """The state of each basis, by the text of its call. One that is absent is yet to be learnt."""

    def evaluate(self, expression: Expression, source: Source) -> EitherArray:
        """An expression's value, with its columns on the last axis."""
        xp = source.xp
        if isinstance(expression, Constant):
            return np.array([expression.value])
        if isinstance(expression, Name):
            if (name := expression.name) not in self.elements:
                return np.array([CONSTANTS[name]])
            values = source.numbers(name).astype(float)
            return values if self.elements[name] else values[..., None]
        function = expression.function
        if test := _label_test(expression):
            column, labels = test
            wanted = np.array([position(column, label, self.levels[column]) for label in labels])
            found = (source.codes(column)[..., None] == wanted).any(axis=-1, keepdims=True)
            return (~found if function == "!=" else found).astype(float)
        x, *others = (self.evaluate(operand, source) for operand in _operands(expression))
        if function in BASES:
            basis, state = basis_of(expression), self.states.get(str(expression))
            return x * np.ones(basis.width) if state is None else basis.columns(x, state, xp)
        if function == "+":
            return functools.reduce(xp.add, others, x)
        if function == "%in%":
            return functools.reduce(xp.logical_or, (x == value for value in others)).astype(float)
        return getattr(xp, _ELEMENTWISE[function, 1 + len(others)])(x, *others).astype(float)

    def column_labels(self, expression: Expression) -> tuple[object, ...]:
        """What tells apart the columns of an expression. It is empty for one plain number."""
        if isinstance(expression, Name):
            return self.elements.get(expression.name, ())
        if isinstance(expression, Constant) or _label_test(expression):
            return ()
        wide = [labels for labels in map(self.column_labels, _operands(expression)) if labels]
        if wide and (expression.function in BASES or len(set(map(len, wide))) > 1):
            raise DataError(f"{expression} cannot take values that have several columns")
        is_straight = expression.function == "s" and not expression.keywords
        if expression.function in BASES and expression.function != "scale" and not is_straight:
            return tuple(range(1, basis_of(expression).width + 1))
        return wide[0] if wide else ()
