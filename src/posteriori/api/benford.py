"""The public `benford` function, and the facade of its result."""

from __future__ import annotations

import math
from decimal import Decimal
from functools import cached_property
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from posteriori.analysis.benford import screening as core
from posteriori.analysis.benford.digit_counts import CountingOptions
from posteriori.analysis.benford.digits import DIGIT_TESTS
from posteriori.analysis.benford.screening import SIGNS
from posteriori.analysis.benford.source import AmountSource
from posteriori.api.base import Picklable, Result
from posteriori.api.posterior import AttemptWrapper, Posterior
from posteriori.errors import check_option, validate_seed

if TYPE_CHECKING:
    from posteriori.data.type_aliases import DataSource, DataValue
    from posteriori.presentation.description import Description


class Screening(core.Screening, Result, Picklable):
    """The result of screening amounts against Benford's law, as `benford` returns it.

    Arrays are indexed like `digits`: `counts` holds the observed counts, and `expected` Benford's probabilities.
    """

    @cached_property
    def posterior(self) -> Posterior:
        """The posterior of the Dirichlet-multinomial model of the digit counts."""
        return Posterior(self._posterior)

    def _describe(self) -> Description:
        from posteriori.presentation.benford import describe_screening

        return describe_screening(self)


def benford(
    data: DataSource | DataValue,
    column: str | None = None,
    *,
    digits: int | str = 1,
    by: str | None = None,
    sign: str = "both",
    minimum: float = 0.0,
    threshold: float | None = None,
    seed: int | None = None,
) -> Screening:
    """Screen amounts against Benford's law.

    Parameters
    ----------
    data
        The amounts, or a table, Dask frame or path that has `column`.
    column
        The name of the column of amounts. It may be omitted if there is only one column.
    digits
        The test: 1 for the first digit, 2 for the first two digits, or "second" for the second digit.
    by
        The name of a column of groups, such as vendors, to rank by their deviation.
    sign
        The amounts to keep: "both", "positive" or "negative".
    minimum
        The smallest absolute amount to keep.
    threshold
        The true mean absolute deviation above which the amounts depart from Benford's law. The default is 0.015, 0.0022
        or 0.012 for the three tests.
    seed
        The seed of the random draws. The default is 0.

    Returns
    -------
    Screening
        The digit counts, the posterior of the deviation, and the verdict.

    Raises
    ------
    DataError
        If the column is missing, is mostly unreadable, or has no amount to screen.
    PosterioriError
        If an option is invalid.
    """
    check_option("column", column, column is None or isinstance(column, str), "the name of a column")
    check_option("by", by, by is None or isinstance(by, str), "the name of a column")
    check_option("digits", digits, isinstance(digits, Integral | str) and digits in DIGIT_TESTS, '1, 2 or "second"')
    check_option("sign", sign, isinstance(sign, str) and sign in SIGNS, f"one of {', '.join(SIGNS)}")
    check_option("minimum", minimum, 0 <= _convert_to_float(minimum) < math.inf, "a non-negative number")
    check_option(
        "threshold", threshold, threshold is None or 0 < _convert_to_float(threshold) < 1, "a number between 0 and 1"
    )
    seed = validate_seed(seed)
    source = AmountSource(data, column)
    test = DIGIT_TESTS[digits]
    options = CountingOptions(source.column, test, sign, float(minimum), by)
    with AttemptWrapper():
        return Screening(source, options, float(threshold or test.threshold), seed)


def _convert_to_float(value: Any) -> float:
    """Return `value` as a float, or NaN, which fails every range check, if it is not a real number."""
    try:
        return float(value) if isinstance(value, Real | Decimal) else math.nan
    except (OverflowError, ValueError):
        return math.nan
