"""Every Python block in the documentation runs, and the numbers in a trailing comment match the value of its line."""

import ast
import re
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from posteriori.compiler.graph.node import OPERATIONS
from posteriori.distributions import FAMILIES
from posteriori.inference.elimination.rule import RULES
from posteriori.inference.engines.registry import ENGINES
from posteriori.modeling.translation.functions import BUILTINS

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
NUMBER_PATTERN = r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
# Matches a comment that starts with a number, or a tuple or list of numbers, optionally followed by text.
EXPECTED_VALUE_COMMENT = re.compile(
    rf"#\s*([(\[]*{NUMBER_PATTERN}(?:[)\]]*, *[(\[]*{NUMBER_PATTERN})*[)\]]*)(?::.*|,? [a-z].*)?$"
)
# The maximum error of a documented value, in units of its last digit: 0.5 for rounding, plus 0.01 to allow for ties.
MAX_LAST_DIGIT_ERROR = 0.51


def compute_last_digit_unit(literal):
    """Return the value of one unit in the last digit of a decimal literal, such as 1e-10 for "1.1e-9"."""
    mantissa, _, exponent = literal.partition("e")
    return 10.0 ** (int(exponent or 0) - len(mantissa.partition(".")[2]))


def is_rounded_to(value, expected_text):
    """Return True if the elements of `value` round to the numbers in `expected_text`."""
    literals = re.findall(NUMBER_PATTERN, expected_text)
    elements = np.ravel(np.asarray(value, dtype=float))
    return len(literals) == len(elements) and all(
        abs(element - float(literal)) <= MAX_LAST_DIGIT_ERROR * compute_last_digit_unit(literal)
        for element, literal in zip(elements, literals)
    )


def run_code_block(source, namespace):
    """Execute `source`, and assert that each expression with an expected-value comment has that value."""
    for statement in ast.parse(source).body:
        last_line = source.splitlines()[statement.end_lineno - 1]
        trailing_text = last_line.encode()[statement.end_col_offset :].decode().strip()  # The offset counts bytes.
        match = EXPECTED_VALUE_COMMENT.match(trailing_text)
        if isinstance(statement, ast.Expr) and match:
            value = eval(compile(ast.Expression(statement.value), "page", "eval"), namespace)
            assert is_rounded_to(value, match[1]), f"{ast.unparse(statement)} returned {value}, expected {match[1]}"
        else:
            exec(compile(ast.Module([statement], []), "page", "exec"), namespace)


@pytest.fixture
def restore_registries():
    """Undo the registrations of a page."""
    with ExitStack() as stack:
        for registry in (FAMILIES, RULES, ENGINES, BUILTINS):
            stack.enter_context(patch.dict(registry))
        yield
    # Modules register operations when they are first imported, so only the documented one is removed.
    OPERATIONS.pop("asinh", None)


@pytest.mark.usefixtures("restore_registries")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run_and_return_the_documented_values(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    namespace = {"__name__": "page"}
    for source in re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M):
        run_code_block(source, namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_point_to_existing_files(page):
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("source", ["2 / 3  # 0.666", "(1, 2)  # (1, 3)", "1e-9  # 1.1e-9: a remark"])
def test_incorrect_documented_value_fails(source):
    with pytest.raises(AssertionError):
        run_code_block(source, {})
