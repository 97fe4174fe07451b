"""Rendering of a model as MathML, which browsers and notebooks typeset without scripts or downloads."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from html import escape

from posteriori.distributions import FAMILIES, Censored, Mixture, Truncated
from posteriori.modeling.notation.parser import Expression, Statement, get_precedence, parse_statements
from posteriori.presentation.formatting import escape_unprintable

# Number of items above which a list literal is abbreviated.
MAX_LIST_ITEMS = 10
MAX_NESTING_DEPTH = 150  # deeper expressions are shown as source text, to stay within the recursion limit
OPERATOR_SYMBOLS = {"-": "−", "*": "⋅", "@": "⋅", "<=": "≤", ">=": "≥", "==": "=", "!=": "≠", "~": "∼"}
GREEK_LETTERS = {unicodedata.name(c).split()[-1].lower().replace("lamda", "lambda"): c for c in "αβγδεζηθκλμνξπρστφχψω"}
CELL_STYLE = "vertical-align:baseline;border:0;padding:.2em .15em"
# Distributions that wrap other distributions, so their arguments get no parameter labels.
WRAPPER_FAMILIES = (Mixture, Truncated, Censored)


def _render_tag(name: str, *children: str) -> str:
    return f"<{name}>{''.join(children)}</{name}>"


def _render_token(name: str, text: str) -> str:
    """Render a token element such as `mi` or `mn`, with `text` escaped."""
    return _render_tag(name, escape(escape_unprintable(text)))


def _render_keyword(text: str) -> str:
    return _render_token("mtext", f"\u00a0{text}\u00a0")


def _render_fenced(inner: str, delimiters: str = "()") -> str:
    return _render_tag(
        "mrow", f'<mo stretchy="false">{delimiters[0]}</mo>', inner, f'<mo stretchy="false">{delimiters[1]}</mo>'
    )


def _join_with_commas(items: Iterable[str]) -> str:
    return _render_tag("mrow", "<mo>,</mo>".join(items))


def _render_identifier(name: str) -> str:
    """Render a name, with Greek letters, and with a subscript for names such as `sigma_y` and `x1`."""
    stem = name.partition("_")[0] if "_" in name else name.rstrip("0123456789")
    subscript = name[len(stem) :].removeprefix("_")
    if subscript and (stem in GREEK_LETTERS or len(stem) == 1):
        return _render_tag(
            "msub",
            _render_identifier(stem),
            _render_token("mn", subscript)
            if subscript.isdigit()
            else _render_token("mi", GREEK_LETTERS.get(subscript, subscript)),
        )
    return _render_token("mi", GREEK_LETTERS.get(name, name))


def _render_call(call: Expression, args: Sequence[str]) -> str:
    """Render a call. The positional arguments of a distribution are labeled with their parameter names."""
    if call.value == "sqrt" and len(args) == 1:
        return _render_tag("msqrt", *args)
    if call.value == "abs" and len(args) == 1:
        return _render_fenced(args[0], "||")
    family = FAMILIES.get(call.value)
    parameter_names = list(family.domains) if family and family not in WRAPPER_FAMILIES else []
    keywords = [
        key or (parameter_names[index] if index < len(parameter_names) else None)
        for index, key in enumerate(call.keywords)
    ]
    keyword_template = '<mtext mathsize="80%" style="opacity:.7">{}=</mtext>'
    labeled_args = [
        keyword_template.format(escape(escape_unprintable(key))) + arg if key else arg
        for key, arg in zip(keywords, args)
    ]
    return _render_tag("mrow", _render_token("mtext", call.value), _render_fenced(_join_with_commas(labeled_args)))


def _render_expression(expression: Expression, depth: int = 0) -> str:
    """Render `expression` as a single MathML element, with only the necessary parentheses."""
    kind = expression.kind
    args = expression.args
    if depth > MAX_NESTING_DEPTH:
        return _render_token("mtext", expression.span.text)

    def render_operand(arg: Expression, min_precedence: float = 0) -> str:
        inner = _render_expression(arg, depth + 1)
        return (
            _render_fenced(inner)
            if get_precedence(arg.kind) < min_precedence and (arg.kind != "/" or kind in ("^", "index"))
            else inner
        )

    precedence = get_precedence(kind)
    match kind:
        case "number":
            return _render_token("mn", re.sub(r"(\.0*\d{5})\d{4,}", r"\1…", expression.span.text).removesuffix(".0"))
        case "name":
            return _render_identifier(expression.value)
        case "text":
            return _render_token("mtext", f"“{expression.value}”")
        case "call":
            return _render_call(expression, [render_operand(arg) for arg in args])
        case "list" | "table":
            items = [
                render_operand(arg) for arg in (args if len(args) <= MAX_LIST_ITEMS else args[: MAX_LIST_ITEMS // 2])
            ]
            if kind == "table":
                items = [_render_token("mtext", f"“{key}”:\u00a0") + item for key, item in zip(expression.value, items)]
            return _render_fenced(
                _join_with_commas(items + ["<mo>…</mo>"] * (len(items) < len(args))), "[]" if kind == "list" else "{}"
            )
        case "index":
            return _render_tag(
                "msub", render_operand(args[0], precedence), _join_with_commas(map(render_operand, args[1:]))
            )
        case "negate" | "not":
            operator = _render_token("mo", "−") if kind == "negate" else _render_keyword("not")
            return _render_tag("mrow", operator, render_operand(args[0], min(precedence + 1, get_precedence("*"))))
        case "/":
            return _render_tag("mfrac", *map(render_operand, args))
        case "^":
            return _render_tag("msup", render_operand(args[0], precedence + 1), render_operand(args[1]))
    operator = _render_keyword(kind) if kind.isalpha() else _render_token("mo", OPERATOR_SYMBOLS.get(kind, kind))
    right = (
        _render_fenced(render_operand(args[1]))
        if args[1].kind == "negate" and precedence > get_precedence("<")
        else render_operand(args[1], precedence + 1)
    )
    return _render_tag(
        "mrow", render_operand(args[0], precedence + (precedence == get_precedence("<"))), operator, right
    )


def _render_statement(statement: Statement) -> str:
    """Render `statement` as a table row, aligned at its operator."""
    if statement.kind == "require":
        left = _render_token("mtext", "require")
        operator = ""
    else:
        left = _render_identifier(statement.name)
        operator = f'<mo form="infix">{OPERATOR_SYMBOLS.get(statement.kind, statement.kind)}</mo>'
        left = (
            _render_tag("msub", left, _join_with_commas(map(_render_expression, statement.axes)))
            if statement.axes
            else left
        )
    sides = {"right": left, "left": operator + _render_expression(statement.expression)}
    cells = (
        f'<td style="text-align:{alignment};{CELL_STYLE}"><math displaystyle="true">{content}</math></td>'
        for alignment, content in sides.items()
    )
    return _render_tag("tr", *cells)


def render_mathml(text: str) -> str:
    """Render model source as an HTML fragment with one row per statement."""
    rows = "".join(map(_render_statement, parse_statements(text)))
    return f'<div style="overflow-x:auto"><table style="font-size:1.1em">{rows}</table></div>'
