"""Printing of short graph expressions in the model notation, with data replaced by their values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from posteriori.compiler.graph.node import Node, walk_graph
from posteriori.compiler.runtime.program import DataContext
from posteriori.modeling.notation.parser import get_precedence
from posteriori.presentation.formatting import format_number

# Maximum number of graph nodes in a printed expression; a larger one is unreadable.
MAX_NODE_COUNT = 40
# Maximum number of characters in a printed formula; a longer one is omitted.
MAX_FORMULA_LENGTH = 180
OPERATOR_SYMBOLS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "multiply_no_nan": "*",
    "div": "/",
    "power": "^",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
}
FUNCTION_NAMES = {name: name for name in ("exp", "log", "log1p", "expm1", "sqrt", "abs", "floor", "logistic", "where")}
FUNCTION_NAMES |= {name: name for name in ("sin", "cos", "tan", "atan", "tanh")} | {"minimum": "min", "maximum": "max"}

FormattedExpression = tuple[str, float]  # the text, and the precedence of its outermost operator
# Magnitude above which a constant is printed at full precision instead of rounded.
MAX_ROUNDED_CONSTANT = 1e4


def _parenthesize(operand: FormattedExpression, min_precedence: float) -> str:
    """Return the text of `operand`, in parentheses if its precedence is below `min_precedence`."""
    return operand[0] if operand[1] >= min_precedence else f"({operand[0]})"


def _format_binary(symbol: str, left: FormattedExpression, right: FormattedExpression) -> FormattedExpression:
    """Format a binary operation, simplifying `a + -b`, `1 * a` and `a * 1 / b`."""
    precedence = get_precedence(symbol)
    if symbol in "+-" and right[0].startswith("-") and (symbol == "+" or right[1] > precedence):
        return f"{_parenthesize(left, precedence)} {'-' if symbol == '+' else '+'} {right[0][1:]}", precedence
    if symbol == "*" and "1" in (left[0], right[0]):
        return right if left[0] == "1" else left
    if symbol == "*" and right[0].startswith("1 / ") and right[1] == precedence:
        return f"{_parenthesize(left, precedence)}{right[0][1:]}", precedence
    if symbol == "*" and left[0].startswith("1 / ") and left[1] == precedence:
        return f"{_parenthesize(right, precedence)}{left[0][1:]}", precedence
    if symbol == "^":
        return f"{_parenthesize(left, precedence + 1)}^{_parenthesize(right, precedence + 1)}", precedence
    left_text = _parenthesize(left, precedence + (precedence < get_precedence("+")))
    right_text = _parenthesize(right, precedence + (symbol not in "+*"))
    return f"{left_text} {symbol} {right_text}", precedence


def _format_constant(value: float) -> FormattedExpression:
    text = format_number(value) if abs(value) < MAX_ROUNDED_CONSTANT else repr(value).removesuffix(".0")
    return text, get_precedence("negate" if value < 0 else "")


def format_sum(terms: Sequence[Node], names: Mapping[Node, str], data: DataContext) -> str | None:
    """Format the sum of `terms`, or return None if it is too long, is not scalar, or uses an unsupported operation."""
    nodes = walk_graph(terms, lambda node: node.placeholders)
    formatted = dict[Node, FormattedExpression]()
    if not terms or len(nodes) > MAX_NODE_COUNT or any(node.plate or node.shape for node in nodes):
        return None
    for node in nodes:
        args = [formatted[arg] for arg in node.args] if node.placeholders else []
        if not node.placeholders:
            formatted[node] = _format_constant(float(data.evaluate(node).flat[0]))
        elif node in names:
            formatted[node] = names[node] if names[node].isidentifier() else f"`{names[node]}`", get_precedence("name")
        elif node.op in OPERATOR_SYMBOLS:
            formatted[node] = _format_binary(OPERATOR_SYMBOLS[node.op], *args)
        elif node.op == "square":
            formatted[node] = _format_binary("^", args[0], _format_constant(2.0))
        elif node.op == "neg":
            formatted[node] = f"-{_parenthesize(args[0], get_precedence('*'))}".removeprefix("--"), get_precedence("*")
        elif node.op in FUNCTION_NAMES:
            formatted[node] = (
                f"{FUNCTION_NAMES[node.op]}({', '.join(text for text, _ in args)})",
                get_precedence("call"),
            )
        else:
            return None
        if len(formatted[node][0]) > MAX_FORMULA_LENGTH:
            return None
    total = formatted[terms[0]]
    for term in terms[1:]:
        total = _format_binary("+", total, formatted[term])
    return total[0] if len(total[0]) <= MAX_FORMULA_LENGTH else None
