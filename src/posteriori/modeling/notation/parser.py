"""The tokenizer and the precedence-climbing (Pratt) parser. Every node of the syntax tree has its source span."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from posteriori.errors import ModelError, SourceSpan

# The maximum length of a model's text, in characters, which bounds the time and memory of parsing.
MAX_SOURCE_CHARACTERS = 1_000_000
# The maximum nesting depth of an expression, which keeps parsing and translation within Python's recursion limit.
MAX_NESTING_DEPTH = 100


class Expression(NamedTuple):
    """A node of the syntax tree.

    `kind` is "number", "text", "name", "list", "table", "call", "index" or an operator. `value` is the literal, the
    name of the variable or function, or the keys of a table.
    """

    kind: str
    value: Any
    args: tuple[Expression, ...]
    span: SourceSpan
    keywords: tuple[str | None, ...] = ()  # the keyword of each argument of a call, or None if it is positional

    def walk(self) -> Iterator[Expression]:
        """Yield this expression and all its subexpressions in preorder."""
        stack = [self]
        while stack:
            expression = stack.pop()
            yield expression
            stack += reversed(expression.args)

    def is_call(self, names: Collection[str]) -> bool:
        return self.kind == "call" and self.value in names

    def find_calls(self, names: Collection[str]) -> list[Expression]:
        """Return the calls of the functions or distributions in `names`, at any depth."""
        return [expression for expression in self.walk() if expression.kind == "call" and expression.value in names]


class Statement(NamedTuple):
    """One of `name[axes] ~ expression`, `name = expression` and `require expression`."""

    kind: str  # "~", "=" or "require"
    name: str
    axes: tuple[Expression, ...]
    expression: Expression
    span: SourceSpan  # the span of the name


class _Token(NamedTuple):
    """A token and its character offsets. The `kind` of a symbol or keyword is its own text."""

    kind: str
    text: str
    start: int
    end: int


_TOKEN_PATTERN = re.compile(
    r"""(?P<skip>[^\S\n]+|\#[^\n]*|\ufeff)
    |(?P<end>[\n;])
    |(?P<number>(?:[0-9]+(?:_[0-9]+)*\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
    |(?P<name>[^\W\d²³][^\W²³]*)
    |(?P<quoted>`[^`\n]+`)
    |(?P<text>"[^"\n]*"|'[^'\n]*'|“[^”\n]*”)
    |(?P<symbol>\*\*|<=|>=|==|!=|[-+*/@^<>=~()\[\]{},:|−×·≤≥≠∼])""",
    re.VERBOSE,
)
# A date with the year first or last. It is rejected, since reading it as arithmetic would be a silent error.
_DATE_PATTERN = re.compile(
    r"(?:(?:1[89]|2[01])\d\d([-/−])(?:0?[1-9]|1[0-2])\1[0-3]?\d"
    r"|[0-3]?\d([-/−])[0-3]?\d\2(?:19|20)\d\d|\d+[-/−]0[1-9])(?![\w.])"
)
_SYMBOL_ALIASES = {"**": "^", "−": "-", "×": "*", "·": "*", "≤": "<=", "≥": ">=", "≠": "!=", "∼": "~"}
KEYWORDS = ("and", "or", "not", "require")
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_NOT_PRECEDENCE = 4
_COMPARISON_PRECEDENCE = 5
_NEGATE_PRECEDENCE = 8
_ATOM_PRECEDENCE = 100
_BINARY_PRECEDENCE = {
    "|": 1,
    "or": 2,
    "and": 3,
    **dict.fromkeys(COMPARISONS, _COMPARISON_PRECEDENCE),
    **dict.fromkeys(("+", "-"), 6),
    **dict.fromkeys(("*", "/", "@"), 7),
    "^": 9,
}
_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}
# The fix that the error message suggests for each common character that is not part of the notation.
_CHARACTER_FIXES = {
    "%": "Write a percentage as a fraction: 0.05 for 5%.",
    "&": "Write `and`.",
    "!": "Write `not`.",
    ".": "Put backticks around a column whose name contains a dot.",
    "²": "Write a power with ^, as in x^2.",
    '"': "Close the quotes on the same line.",
    "`": "Close the backticks on the same line.",
}


def get_precedence(kind: str) -> float:
    """Return the precedence of an expression kind. It is highest for non-operators, which never need parentheses."""
    return {**_BINARY_PRECEDENCE, "not": _NOT_PRECEDENCE, "negate": _NEGATE_PRECEDENCE}.get(kind, _ATOM_PRECEDENCE)


def _make_date_error(span: SourceSpan) -> ModelError:
    """Return the error for a date literal. The suggested fix uses that date if its year comes first."""
    from datetime import date

    example = date(2024, 1, 1)
    fields = [*map(int, re.split(r"\D", span.text)), 1]
    has_leading_year = fields[0] > 999
    if has_leading_year:
        with suppress(ValueError):
            example = date(*fields[:3])
    day_count = (example - date(1970, 1, 1)).days
    fix = (
        f"Dates are days since 1970-01-01, so write (date - {day_count}) for the days since {example}. "
        "For arithmetic, put spaces around the signs."
    )
    return ModelError(f"{span.text} looks like a date, but would be read as arithmetic", at=span, fix=fix)


def _tokenize(source: str) -> list[_Token]:
    """Split `source` into tokens, ending with an "end" token. A newline inside brackets is whitespace."""
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise ModelError(f"the text has {len(source):,} characters, and the limit is {MAX_SOURCE_CHARACTERS:,}")
    tokens = []
    offset = 0
    bracket_depth = 0
    while offset < len(source):
        match = _TOKEN_PATTERN.match(source, offset)
        if not match:
            span = SourceSpan(source, offset, offset + 1)
            raise ModelError(f"{span.text!r} is not part of the notation", at=span, fix=_CHARACTER_FIXES.get(span.text))
        kind = str(match.lastgroup)
        text = _SYMBOL_ALIASES.get(match.group(), match.group())
        if kind == "number" and (date_match := _DATE_PATTERN.match(source, offset)):
            raise _make_date_error(SourceSpan(source, offset, date_match.end()))
        if kind == "symbol" or (kind == "name" and text in KEYWORDS):
            kind = text
            bracket_depth += (text in "([{") - (text in ")]}")
        elif kind in ("quoted", "text"):
            kind = "name" if kind == "quoted" else kind
            text = text[1:-1]
        if kind != "skip" and not (text == "\n" and bracket_depth > 0):
            tokens.append(_Token(kind, text, offset, match.end()))
        offset = match.end()
    return [*tokens, _Token("end", "", offset, offset)]


class _Parser:
    """A cursor over the tokens of `source`, with one method for each rule of the grammar."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.tokens = _tokenize(source)
        self.token_index = 0
        self.nesting_depth = 0

    @property
    def next_token(self) -> _Token:
        return self.tokens[min(self.token_index, len(self.tokens) - 1)]

    def consume_token(self) -> _Token:
        token = self.next_token
        self.token_index += 1
        return token

    def accept_token(self, kind: str) -> bool:
        """Consume the next token if it has the given kind, and return whether it did."""
        return self.next_token.kind == kind and bool(self.consume_token())

    def make_span(self, start: int) -> SourceSpan:
        """Return the span from the offset `start` to the end of the last consumed token."""
        return SourceSpan(self.source, start, self.tokens[self.token_index - 1].end)

    def make_error(self, cause: str, fix: str | None = None, token: _Token | None = None) -> ModelError:
        """Return an error located at `token`, which defaults to the next token."""
        token = token or self.next_token
        return ModelError(cause, at=SourceSpan(self.source, token.start, token.end), fix=fix)

    def make_unexpected_token_error(self, expected: str) -> ModelError:
        token = self.next_token
        if token.kind == "end":
            cause = f"the statement ends where {expected} should follow"
            return self.make_error(cause, "To continue on the next line, open a bracket.")
        fix = None
        if token.kind == "=":
            fix = "To compare, write ==."
        elif token.kind in ("name", "("):
            fix = "To multiply, write *; put backticks around a name with spaces."
        return self.make_error(f"expected {expected}, but found {token.text}", fix)

    def parse_statement(self) -> Statement:
        token = self.next_token
        span = SourceSpan(self.source, token.start, token.end)
        if self.accept_token("require"):
            return Statement("require", "", (), self.parse_expression(), span)
        if not self.accept_token("name"):
            raise self.make_unexpected_token_error("a name, as in `theta ~ Uniform(0, 1)`")
        axes = self.parse_items(self.consume_token())[0] if self.next_token.kind == "[" else ()
        if self.next_token.kind not in ("~", "="):
            fix = "Write `name ~ Distribution(...)` for a random variable, or `name = formula` for a derived quantity."
            raise self.make_error(f"expected ~ or = after {token.text}", fix)
        return Statement(self.consume_token().kind, token.text, axes, self.parse_expression(), span)

    def parse_items(self, opening: _Token) -> tuple[tuple[Expression, ...], tuple[Any, ...]]:
        """Parse comma-separated items through the bracket that closes `opening`, and return them with their keys."""
        closing = _CLOSING_BRACKETS[opening.kind]
        items, keys = [], []
        used_keys = set()
        while not self.accept_token(closing):
            key = self.parse_key(opening)
            if key is not None and key in used_keys:
                raise self.make_error(f"{key} is given twice", token=self.tokens[self.token_index - 2])
            used_keys.add(key)
            items.append(self.parse_expression(0 if opening.kind == "[" else 1))  # only square brackets may hold `|`
            keys.append(key)
            if not self.accept_token(",") and self.next_token.kind != closing:
                has_newline = "\n" in self.source[self.tokens[self.token_index - 1].end : self.next_token.start]
                if self.next_token.kind == "end" or has_newline:
                    raise self.make_error("this bracket is not closed", f"Add {closing}, or a comma.", opening)
                raise self.make_unexpected_token_error(f"a comma or {closing}")
        return tuple(items), tuple(keys)

    def parse_key(self, opening: _Token) -> str | None:
        """Parse the `"key":` of a table item or the `keyword=` of an argument. Return None if the item has neither."""
        lookahead = (self.next_token.kind, self.tokens[min(self.token_index + 1, len(self.tokens) - 1)].kind)
        if opening.kind == "{":
            if lookahead != ("text", ":"):
                raise self.make_unexpected_token_error('a quoted name and a colon, as in {"fair": 0.9}')
        elif opening.kind != "(" or lookahead != ("name", "="):
            return None
        key = self.consume_token().text
        self.consume_token()
        return key

    def parse_expression(self, outer_precedence: int = 1) -> Expression:
        """Parse operators whose precedence exceeds `outer_precedence`. `a < b < c` becomes `a < b and b < c`."""
        self.nesting_depth += 1
        if self.nesting_depth > MAX_NESTING_DEPTH:
            cause = f"the expression is nested more than {MAX_NESTING_DEPTH} deep"
            raise self.make_error(cause, "Define its subexpressions in separate statements.")
        start = self.next_token.start
        left = self.parse_operand()
        last_compared = None
        while (operator_precedence := _BINARY_PRECEDENCE.get(self.next_token.kind, 0)) > outer_precedence:
            operator = self.consume_token().kind
            # `^` associates to the right, and its exponent may be negated.
            right = self.parse_expression(_NEGATE_PRECEDENCE - 1 if operator == "^" else operator_precedence)
            is_comparison = operator_precedence == _COMPARISON_PRECEDENCE
            if is_comparison and last_compared:
                comparison = Expression(
                    operator, None, (last_compared, right), self.make_span(last_compared.span.start)
                )
                left = Expression("and", None, (left, comparison), self.make_span(start))
            else:
                left = Expression(operator, None, (left, right), self.make_span(start))
            last_compared = right if is_comparison else None
        self.nesting_depth -= 1
        return left

    def parse_operand(self) -> Expression:
        """Parse a prefix operation, or a literal, name, call or bracketed expression with its subscripts."""
        token = self.next_token
        if token.kind not in ("-", "+", "not", "number", "text", "name", *_CLOSING_BRACKETS):
            raise self.make_unexpected_token_error("a value")
        self.consume_token()
        if token.kind in ("-", "+", "not"):
            operand = self.parse_expression(_NOT_PRECEDENCE if token.kind == "not" else _NEGATE_PRECEDENCE)
            kind = "negate" if token.kind == "-" else "not"
            return operand if token.kind == "+" else Expression(kind, None, (operand,), self.make_span(token.start))
        if token.kind == "name" and self.next_token.kind == "(":
            args, keys = self.parse_items(self.consume_token())
            operand = Expression("call", token.text, args, self.make_span(token.start), keys)
        elif token.kind in _CLOSING_BRACKETS:
            args, keys = self.parse_items(token)
            if not args or (token.kind == "(" and (len(args) > 1 or keys[0])):
                fix = "Write a list in square brackets: [1, 2]."
                raise self.make_error("these brackets must contain a value", fix, token)
            kind = "list" if token.kind == "[" else "table"
            operand = args[0] if token.kind == "(" else Expression(kind, keys, args, self.make_span(token.start))
        else:
            value = float(token.text) if token.kind == "number" else token.text
            if value == math.inf:
                raise self.make_error(f"{token.text} is too large a number", token=token)
            operand = Expression(token.kind, value, (), self.make_span(token.start))
        while self.next_token.kind == "[":
            indices, _ = self.parse_items(self.consume_token())
            operand = Expression("index", None, (operand, *indices), self.make_span(token.start))
        return operand


def parse_statements(source: str) -> list[Statement]:
    """Parse a model, whose statements are separated by newlines or semicolons."""
    parser = _Parser(source)
    statements = []
    while parser.token_index < len(parser.tokens):
        if not parser.accept_token("end"):
            statements.append(parser.parse_statement())
            if parser.next_token.kind != "end":
                raise parser.make_unexpected_token_error("the end of the statement")
    return statements


def parse_expression(source: str) -> Expression:
    """Parse a query or a condition, which must be exactly one expression."""
    if not isinstance(source, str):
        raise ModelError(f'a query must be a string such as "a - b", not {type(source).__name__}')
    parser = _Parser(source.strip())
    expression = parser.parse_expression()
    if parser.token_index < len(parser.tokens) - 1:
        raise parser.make_unexpected_token_error("the end of the expression")
    return expression
