"""Parse a formula into a tree of R's expressions. Nothing in the text is ever run."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pmle.errors import ModelError

if TYPE_CHECKING:
    import lark

# The rules go from the loosest operator to the tightest, as in R.
_GRAMMAR = r"""
    ?start: "~"? either
    !?either: both | either ("|" | "||") both -> binary
    !?both: negation | both "&" negation -> binary
    !?negation: comparison | "!" negation -> unary
    !?comparison: sum | sum ("==" | "!=" | "<" | "<=" | ">" | ">=") sum -> binary
    !?sum: product | sum ("+" | "-") product -> binary
    !?product: special | product ("*" | "/") special -> binary
    !?special: interaction | special ("%in%" | "%%" | "%/%") interaction -> binary
    !?interaction: signed | interaction ":" signed -> binary
    !?signed: power | ("+" | "-") signed -> unary
    !?power: atom | atom ("^" | "**") signed -> binary
    ?atom: NUMBER -> number
        | STRING -> string
        | (NAME | QUOTED_NAME) -> name
        | NAME "(" (argument ("," argument)*)? ")" -> call
        | "(" either ")" -> brackets
        | ("(" either ("," either)+ ")" | "[" either ("," either)* "]") -> vector
    ?argument: either | NAME "=" either -> keyword

    NUMBER.2: /([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?/
    NAME: /([^\W\d]|\.)[\w.]*/
    QUOTED_NAME: /`[^`]+`/
    STRING: /"[^"]*"|'[^']*'/
    %ignore /\s+/
"""
_PLAIN_NAME = re.compile(r"[^\W\d][\w.]*")
_TRUTH = {"TRUE": 1.0, "FALSE": 0.0, "True": 1.0, "False": 0.0}
_UNSPACED = ("^", ":", "/", "%%", "%/%")
"""The operators that R prints without spaces."""
_MOST_DEPTH = 100
"""How deeply expressions may nest. A long sum of terms counts as one level."""


@dataclass(frozen=True)
class Name:
    """A column's name."""

    name: str

    def __str__(self) -> str:
        return self.name if _PLAIN_NAME.fullmatch(self.name) else f"`{self.name}`"


@dataclass(frozen=True)
class Constant:
    """A number, a truth value or a label, with the text by which it is shown."""

    value: float | str
    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Call:
    """A function or an operator, with its arguments. Brackets are the function "("."""

    function: str
    arguments: tuple["Expression", ...]
    keywords: tuple[tuple[str, "Expression"], ...] = ()

    def __str__(self) -> str:
        function, texts = self.function, list(map(str, self.arguments))
        if function == "(" or _PLAIN_NAME.match(function):
            texts += [f"{keyword} = {value}" for keyword, value in self.keywords]
            return f"{function.strip('(')}({', '.join(texts)})"
        if len(texts) == 1:
            return function + texts[0]
        return (function if function in _UNSPACED else f" {function} ").join(texts)


Expression = Name | Constant | Call


@functools.cache
def _parser() -> "lark.Lark":
    import lark  # It is imported on first use, so that `import pmle` does not pay for it.

    @lark.v_args(inline=True)
    class Builder(lark.Transformer[str, Expression]):
        def number(self, text: str) -> Expression:
            return Constant(float(text), f"{float(text):.15g}")

        def string(self, text: str) -> Expression:
            return Constant(text[1:-1], f'"{text[1:-1]}"')

        def name(self, text: str) -> Expression:
            return Constant(_TRUTH[text], text.upper()) if text in _TRUTH else Name(text.strip("`"))

        def keyword(self, name: str, value: Expression) -> tuple[str, Expression]:
            return str(name), value

        def call(self, function: str, *given: Expression | tuple[str, Expression]) -> Expression:
            keywords = tuple(one for one in given if isinstance(one, tuple))
            arguments = tuple(one for one in given if not isinstance(one, tuple))
            return Call(str(function), arguments, keywords)

        def brackets(self, inner: Expression) -> Expression:
            return Call("(", (inner,))

        def vector(self, *entries: Expression) -> Expression:
            return Call("c", entries)

        def unary(self, operator: str, operand: Expression) -> Expression:
            return Call(str(operator), (operand,))

        def binary(self, left: Expression, operator: str, right: Expression) -> Expression:
            # A sum is kept flat, since a formula may have hundreds of terms.
            if operator == "+" and isinstance(left, Call) and left.function == "+":
                return Call("+", (*left.arguments, right))
            return Call(operator.replace("**", "^"), (left, right))

    return lark.Lark(_GRAMMAR, parser="lalr", transformer=Builder())


def parse(text: str) -> Expression:
    """The tree of a formula's text. An error points at the place where it cannot be read."""
    import lark

    try:
        tree: Expression = _parser().parse(text)  # type: ignore[assignment]
    except lark.UnexpectedInput as error:
        ended = isinstance(error, lark.UnexpectedToken) and error.token.type == "$END"
        place = len(text.rstrip()) if ended else error.pos_in_stream or 0
        shown = re.sub(r"\s", " ", text)
        raise ModelError(
            f"this formula cannot be read. {_advice(text, place)}\n  {shown}\n  {' ' * place}^"
        ) from None
    level = [tree]
    for _ in range(_MOST_DEPTH):
        level = [inner for outer in level if isinstance(outer, Call) for inner in _inside(outer)]
    if level:
        raise ModelError(f"a formula's expressions may nest at most {_MOST_DEPTH} deep")
    return tree


def _advice(text: str, place: int) -> str:
    """A sentence on the likely reason why the text cannot be read from this place on."""
    if not text.strip(" ~"):
        return 'It is empty: write "1" for an intercept alone.'
    if text[place : place + 1] == "~":
        return f"It takes no outcome, which is named elsewhere: write {text[place:].strip()!r}."
    if text.count("(") != text.count(")"):
        return "Its brackets do not match."
    if place >= len(text.rstrip()):
        return "It ends too early."
    return (
        f"It has {text[place:].split()[0]!r} out of place. Join terms with +, and put a column's "
        "name in backticks if it has spaces or signs, as in `body mass`."
    )


def _inside(call: Call) -> list[Expression]:
    return [*call.arguments, *(value for _, value in call.keywords)]


def walk(expression: Expression) -> Iterator[Expression]:
    """An expression and all those in it, the inner ones first."""
    if isinstance(expression, Call):
        for inner in _inside(expression):
            yield from walk(inner)
    yield expression
