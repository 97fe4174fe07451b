"""Tests of the statistics, the verdict and the argument checks of a screening."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from posteriori import PosterioriError, benford
from tests.analysis.benford.references import (
    ALL_COUNTS,
    BENFORD_PROBABILITIES,
    EXTREME_DEVIATION_COUNTS,
    LEDGER_PATH,
    MILD_DEVIATION_COUNTS,
    SMALL_SAMPLE_COUNTS,
    integrate_kappa,
    screen_counts,
)


@pytest.mark.parametrize("counts", ALL_COUNTS)
def test_chi_square_test_and_bayes_factor_match_scipy(counts):
    result = screen_counts(counts)
    n = sum(counts)
    assert_allclose([result.chi_square, result.p_value], stats.chisquare(counts, n * BENFORD_PROBABILITIES), rtol=1e-10)
    _, _, log_evidence = integrate_kappa(counts)
    expected = log_evidence - stats.multinomial.logpmf(counts, n, BENFORD_PROBABILITIES)
    assert result.log_bayes_factor == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("counts", "options", "expected_verdict", "expected_excess"),
    [
        (SMALL_SAMPLE_COUNTS, {}, "too few to tell", []),
        ([0, 0, 0, 0, 0, 0, 0, 0, 1], {}, "too few to tell", []),
        (EXTREME_DEVIATION_COUNTS, {}, "departs", [6, 7]),
        (np.rint(20_000 * BENFORD_PROBABILITIES).astype(int), {}, "conforms", []),
        (100 * np.array(MILD_DEVIATION_COUNTS), {}, "conforms", [4, 3]),
        (100 * np.array(MILD_DEVIATION_COUNTS), {"threshold": 0.005}, "departs", [4, 3]),
    ],
)
def test_counts_give_the_expected_verdict_and_excess_digits(counts, options, expected_verdict, expected_excess):
    result = screen_counts(counts, **options)
    assert result.verdict == expected_verdict
    assert result.excess == expected_excess


def test_benford_amounts_rarely_depart_and_uniform_digits_always_do():
    rng = np.random.default_rng(0)
    verdicts = [benford(10 ** rng.uniform(0, 4, n)).verdict for n in rng.integers(30, 300, 60)]
    assert verdicts.count("departs") <= 3  # At a false-alarm rate of 1%, a higher count has probability 0.003.
    assert {benford(rng.uniform(1, 10, 500)).verdict for _ in range(5)} == {"departs"}


def test_narrow_range_is_reported_despite_an_outlier():
    heights = np.append(np.random.default_rng(0).normal(170, 9, 500), 1e6)
    summary = str(benford(heights))
    assert "too narrow" in summary
    assert "not proof of fraud" in summary
    assert not benford(LEDGER_PATH, "amount").is_narrow


def test_groups_can_be_selected_by_label_and_missing_labels_form_a_group():
    result = benford({"who": [7, None, 7, 8], "paid": [12, 15, 30, 0]}, "paid", by="who")
    assert set(result.groups) == {7, None}
    assert result.group("7").rows(1) == [{"row": 1, "who": 7, "paid": 12}]
    assert result.group(None).n == 1
    with pytest.raises(PosterioriError, match="not a group"):
        result.group(9)


@pytest.mark.parametrize(
    "query",
    [
        pytest.param(lambda result: result.rows(10), id="digit out of range"),
        pytest.param(lambda result: result.rows("1"), id="digit as text"),
        pytest.param(lambda result: result.ranking, id="ranking without groups"),
        pytest.param(lambda result: result.departure.ppf(95), id="probability above 1"),
    ],
)
def test_invalid_query_raises(query):
    with pytest.raises(PosterioriError):
        query(screen_counts(SMALL_SAMPLE_COUNTS))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "no amounts"),
        ([0, None], {}, "1 zero, 1 blank"),
        (5, {}, "single value"),
        (None, {}, "single value"),
        (np.ones((3, 2)), {}, "one column"),
        (["a", "b", "1"], {}, "not amounts.*'a'"),
        (["2024-01-02", "2024-01-03"], {}, "not amounts"),
        ([True, False], {}, "not amounts"),
        (np.array(["2024-01-02"], "M8[D]"), {}, "dates"),
        (["1,234", "2,345"], {}, "ambiguous"),
        (["1,5", "2.5"], {}, "different decimal mark"),
        ({"a": [1], "b": [2]}, {}, "not named"),
        ({"amount": [1]}, {"column": "amont"}, "Did you mean amount"),
        ({"a": [1], "b": [2, 3]}, {"column": "a", "by": "b"}, "one label for each"),
        ("absent.csv", {"column": "a"}, "no file"),
        ([1], {"digits": 3}, "digits is 3"),
        ([1], {"digits": True}, "digits is True"),
        ([1], {"sign": "+"}, "one of both"),
        ([1], {"minimum": np.nan}, "minimum is nan"),
        ([1], {"threshold": 1.5}, "between 0 and 1"),
    ],
)
def test_invalid_input_raises_with_the_cause(data, options, message):
    with pytest.raises(PosterioriError, match=message):
        benford(data, **options)
