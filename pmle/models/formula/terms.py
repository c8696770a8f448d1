"""Expand a formula into its terms, by the rules of Wilkinson and Rogers as R applies them.

A *variable* is a column or an expression of columns, such as `log(x)`. A *term* is a product of
variables, and the intercept is the product of none.
"""

import functools
import itertools
from dataclasses import dataclass

from pmle.errors import ModelError
from pmle.models.formula import functions
from pmle.models.formula.syntax import Call, Constant, Expression, Name, parse, walk

Product = tuple[Expression, ...]
"""A term's variables, in the order in which the formula first names them."""
_Sum = list[frozenset[Expression]]

_MOST_TERMS = 5000
_TENSOR_SMOOTHS = ("te", "ti", "t2")
_SMOOTH_OPTIONS = ("k", "by", "cyclic")
_USUAL_K = Constant(10.0, "10")


@dataclass(frozen=True)
class RandomTerm:
    """`(terms | grouping)`: coefficients that vary from one group to the next."""

    terms: tuple[Product, ...]
    group_columns: tuple[str, ...]
    """Each combination of these columns' values is a group."""
    correlated: bool

    @property
    def per(self) -> str:
        """The name of the grouping."""
        return ":".join(self.group_columns)


@dataclass(frozen=True)
class SmoothTerm:
    """`s(x, k, by, cyclic)`, as variables."""

    straight: Call
    """Its straight part, whose text is also its name. A cyclic smooth has no such column."""
    curve: Call
    by: Expression | None
    is_cyclic: bool

    @property
    def variables(self) -> Product:
        """Those of its curve."""
        return (self.curve,) if self.by is None else (self.curve, self.by)


@dataclass(frozen=True)
class Formula:
    """A formula, expanded."""

    text: str
    """Its text, with the spacing made regular."""
    terms: tuple[Product, ...]
    """The fixed terms: the intercept if it has one, the main effects, and then the interactions."""
    offsets: tuple[Expression, ...]
    random: tuple[RandomTerm, ...]
    smooths: tuple[SmoothTerm, ...]
    """Their straight parts are among the `terms`."""

    @property
    def variables(self) -> list[Expression]:
        """The variables of all its terms, fixed, random and smooth."""
        terms = itertools.chain(self.terms, *(random.terms for random in self.random))
        curves = (smooth.variables for smooth in self.smooths)
        return list(dict.fromkeys(itertools.chain(*terms, *curves)))

    @property
    def columns(self) -> list[str]:
        """The names in its variables and offsets."""
        parts = (part for whole in (*self.variables, *self.offsets) for part in walk(whole))
        return list(dict.fromkeys(part.name for part in parts if isinstance(part, Name)))


def expand(text: str) -> Formula:
    """Parse, check and expand a formula."""
    tree = parse(text)
    try:
        return _formula(tree)
    except ModelError as error:
        raise ModelError(f"in the formula {text!r}, {error}") from None


def _formula(tree: Expression) -> Formula:
    expansion = _Expansion()
    terms = expansion.of(tree, added=True)
    # The sort is stable, so terms of one degree stay in the order in which they were written.
    variables = dict.fromkeys(smooth.straight for smooth in expansion.smooths) | expansion.variables
    products = [
        tuple(variable for variable in variables if variable in term)
        for term in sorted(terms, key=len)
    ]
    return Formula(
        str(tree),
        ((),) * expansion.intercept + tuple(products),
        tuple(dict.fromkeys(expansion.offsets)),
        tuple(dict.fromkeys(expansion.random)),
        tuple(dict.fromkeys(expansion.smooths)),
    )


class _Expansion:
    """A walk over a formula's tree, which collects on the way all that is not a fixed term."""

    def __init__(self) -> None:
        self.intercept = True
        self.variables: dict[Expression, None] = {}
        self.offsets: list[Expression] = []
        self.random: list[RandomTerm] = []
        self.smooths: list[SmoothTerm] = []

    def of(self, tree: Expression, *, added: bool | None) -> _Sum:
        """The terms of a tree. It is added, or subtracted, or with None a part of a product."""
        subtracted = None if added is None else not added
        match tree:
            case Constant(0 | 1 as value):
                self.intercept = (value == 1) == (added is not False)
                return []
            case Call("(", (Call("|" | "||" as bar, (left, right)),)) if added:
                self.random += _random_terms(left, right, correlated=bar == "|")
                return []
            case Call("s") if added:
                self.smooths.append(smooth := _smooth_term(tree))
                by = {} if smooth.by is None else {smooth.by: None}
                self.variables |= by
                return [] if smooth.is_cyclic else [frozenset({smooth.straight, *by})]
            case Call("offset", (inner,), ()) if added:
                functions.check(inner)
                self.offsets.append(inner)
                return []
            case Call("(", (Call("|" | "||"),)) | Call("offset", (_,), ()):
                raise ModelError(f"{tree} can only be added, as a term of its own")
            case Call("(" | "+", parts):
                return _distinct([term for part in parts for term in self.of(part, added=added)])
            case Call("-", (*left, right)):
                kept = self.of(left[0], added=added) if left else []
                removed = self.of(right, added=subtracted)
                return [term for term in kept if term not in removed]
            case Call("^", (base, exponent)):
                return self._power(tree, base, exponent)
            case Call(":" | "*" | "/" | "%in%" as operator, operands):
                return _distinct(_combined(operator, *(self._factor(tree, x) for x in operands)))
        _check_variable(tree)
        self.variables[tree] = None
        return [frozenset({tree})]

    def _factor(self, whole: Expression, operand: Expression) -> _Sum:
        if isinstance(operand, Constant) or not (terms := self.of(operand, added=None)):
            raise ModelError(f"{whole} is not a product of terms. For arithmetic, write I({whole})")
        return terms

    def _power(self, whole: Expression, base: Expression, exponent: Expression) -> _Sum:
        terms = result = self._factor(whole, base)
        order = exponent.value if isinstance(exponent, Constant) else None
        # R reads x^2 as plain x, which is never what was meant.
        if len(terms) == 1 or not (isinstance(order, float) and order >= 1 and order.is_integer()):
            raise ModelError(
                f"{whole} would cross terms, as (a + b + c)^2 does. For a power, write I({whole})"
            )
        for _ in range(min(int(order), len(terms)) - 1):
            result = _distinct(_combined(":", terms, result))
        return result


def _combined(operator: str, left: _Sum, right: _Sum) -> _Sum:
    if operator == "%in%":
        return [term.union(*right) for term in left]
    if operator == "/":
        return left + [term.union(*left) for term in right]
    crossed = [a | b for a in left for b in right]
    return crossed if operator == ":" else left + right + crossed


def _distinct(terms: _Sum) -> _Sum:
    if len(terms := list(dict.fromkeys(terms))) > _MOST_TERMS:
        raise ModelError(f"there are more than {_MOST_TERMS:,} terms")
    return terms


def _check_variable(variable: Expression) -> None:
    match variable:
        case Name("."):
            raise ModelError("'.' does not stand for the other columns: name them")
        case Call("|" | "||"):
            raise ModelError(f"{variable} needs brackets around the random term, as in (1 | site)")
        case Call(function) if function in _TENSOR_SMOOTHS:
            raise ModelError(
                f"{variable} is a smooth of several variables, and {function}() is not supported. "
                "Add smooths of one, as in s(x) + s(z), or cross splines, as in ns(x, 4):ns(z, 4)."
            )
    functions.check(variable, as_variable=True)


def _smooth_term(call: Call) -> SmoothTerm:
    """The meaning of a call of `s`."""
    named = [*zip(_SMOOTH_OPTIONS, call.arguments[1:], strict=False), *call.keywords]
    options = {name: value for name, value in named if value not in (Name("None"), Name("NULL"))}
    k, by = options.get("k", _USUAL_K), options.get("by")
    unknown = options.keys() - set(_SMOOTH_OPTIONS) or len(dict(named)) < len(named)
    if unknown or not 1 <= len(call.arguments) <= 4 or not isinstance(k, Constant):
        raise ModelError(
            f"{call} does not match s(x, k=10, by=None, cyclic=None), a smooth of one variable. "
            "For a period, write cyclic=(0, 24); for a random effect, (1 | group)."
        )
    if isinstance(by, Constant) and isinstance(by.value, str):
        by = Name(by.value)
    x, period = call.arguments[0], [("cyclic", options["cyclic"])] if "cyclic" in options else []
    for variable in filter(None, (x, by)):
        _check_variable(variable)
    functions.basis_of(curve := Call("s", (x,), (("k", k), *period)))
    return SmoothTerm(Call("s", (x,)), curve, by, bool(period))


def _random_terms(left: Expression, right: Expression, *, correlated: bool) -> list[RandomTerm]:
    """The terms of `(left | right)`, one for each grouping that `right` expands to."""
    inner, groupings = _formula(left), _formula(right)
    for smooth in inner.smooths:
        raise ModelError(
            f"{smooth.straight} cannot be in a random term. For a curve in each group, write "
            f"s({smooth.straight.arguments[0]}, by={right})."
        )
    nested = inner.offsets or inner.random or groupings.offsets or groupings.random
    if nested or groupings.smooths or not inner.terms or not any(groupings.terms):
        raise ModelError(f"({left} | {right}) must have terms before its bar, and groups after it")
    make = functools.partial(RandomTerm, inner.terms, correlated=correlated)
    return [make(tuple(map(_group_column, term))) for term in groupings.terms if term]


def _group_column(variable: Expression) -> str:
    match variable:
        case Name(name) | Call("factor" | "as.factor" | "C", (Name(name),), ()):
            return name
    raise ModelError(f"the groups must be given by columns, and {variable} is not one")
