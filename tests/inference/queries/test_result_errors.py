"""Every result carries an error that covers its distance from an independent reference, and names its method."""

import copy
import itertools
import json
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

from posteriori import ArrayWithError, InferenceError, Model

# A Gamma(9, 4) posterior, which `method=` makes each engine compute.
GAMMA_MODEL, GAMMA_DATA, GAMMA_REFERENCE = (
    "x ~ Gamma(2, 1); y ~ Poisson(x)",
    {"y": [1, 4, 2]},
    stats.gamma(9, scale=0.25),
)
POINTS, PROBABILITIES = np.array([1.0, 2.0, 3.5]), np.array([0.025, 0.5, 0.9])
SEED_COUNT = 8


def find_shortest_interval(reference, mass):
    tail = optimize.brentq(
        lambda t: reference.pdf(reference.ppf(t)) - reference.pdf(reference.ppf(t + mass)), 1e-6, 0.09
    )
    return reference.ppf([tail, tail + mass])


def list_results(marginal, reference, mode):
    """Return pairs of a result and its reference value, for every numeric method."""
    pairs = [
        (getattr(marginal, name)(), getattr(reference, name)()) for name in ("mean", "var", "std", "median", "entropy")
    ]
    for name in ("pdf", "cdf", "sf", "logpdf", "logcdf", "logsf"):
        pairs.append((getattr(marginal, name)(POINTS), getattr(reference, name)(POINTS)))
    pairs += [
        (getattr(marginal, name)(PROBABILITIES), getattr(reference, name)(PROBABILITIES)) for name in ("ppf", "isf")
    ]
    pairs += [(marginal.moment(order), reference.moment(order)) for order in (2, 3)]
    pairs += zip(marginal.interval(0.9), reference.interval(0.9))
    pairs += zip(marginal.stats("mvsk"), reference.stats("mvsk"))
    pairs += zip(marginal.hdi(0.9), find_shortest_interval(reference, 0.9))
    return [*pairs, (marginal.mode(), mode)]


def compute_error_ratios(pairs):
    """Return the true errors divided by the reported ones. The references are accurate to about 1e-12."""
    assert all(np.shape(result.error) == np.shape(result) for result, _ in pairs)
    return np.hstack([np.abs(result - expected) / (result.error + 1e-12) for result, expected in pairs])


@pytest.mark.parametrize(("method", "max_error"), [(None, 1e-4), ("quadrature", 1e-3)])
def test_deterministic_errors_cover_the_reference_and_are_small(method, max_error):
    marginal = Model(GAMMA_MODEL).posterior(GAMMA_DATA, method=method)["x"]
    pairs = list_results(marginal, GAMMA_REFERENCE, mode=2.0)
    assert compute_error_ratios(pairs).max() <= 1
    assert max(np.max(result.error) for result, _ in pairs) < 2 * max_error
    assert {result.method for result, _ in pairs} <= {"exact", "quadrature"}
    assert marginal.mean().method == marginal.cdf(2).method == marginal.median().method == (method or "exact")


@pytest.mark.parametrize("method", ["importance", "nuts"])
def test_sampled_errors_cover_the_reference(method):
    model = Model(GAMMA_MODEL)
    marginals = [model.posterior(GAMMA_DATA, method=method, seed=seed)["x"] for seed in range(SEED_COUNT)]
    pairs = [pair for marginal in marginals for pair in list_results(marginal, GAMMA_REFERENCE, mode=2.0)]
    ratios = compute_error_ratios(pairs)
    assert (ratios > 1).mean() <= 0.05
    assert ratios.max() < 3
    assert marginals[0].cdf(2.0).error < 0.05
    assert marginals[0].median().error < 0.2 * GAMMA_REFERENCE.std()
    assert marginals[0].mean().method == marginals[0].cdf(2.0).method == method


def test_query_that_needs_draws_reports_them_and_leaves_the_error_of_the_fit():
    posterior = Model("a[6] ~ Normal(0, 1)").posterior()
    probability = posterior.prob("a[0] * a[1] * a[2] + a[3] * a[4] * a[5] > 0")
    assert probability.method == "sampling"
    assert abs(probability - 0.5) < 2 * probability.error < 0.02
    assert posterior.error < 1e-9


def test_probability_near_one_does_not_claim_to_be_certain():
    probability = Model(GAMMA_MODEL).posterior(GAMMA_DATA, method="nuts").prob("x > 0.3")
    assert abs(probability - GAMMA_REFERENCE.sf(0.3)) <= probability.error < 0.01


def test_sampled_density_resolves_a_narrow_peak():
    model = Model(
        "x ~ Mixture([0.8, 0.2], [Normal(0, 2), Normal(-1, 0.02)]);b[4] ~ Logistic(x / 1e9, 1); y ~ Logistic(sum(b), 1)"
    )
    marginal = model.posterior(y=0.0)["x"]
    density = marginal.pdf(-1)
    assert abs(density - (0.8 * stats.norm.pdf(-1, 0, 2) + 0.2 * stats.norm.pdf(0, 0, 0.02))) < density.error < 2
    assert abs(marginal.mode() + 1) < 0.05


def test_sampled_density_beyond_the_draws_is_integrated_or_raises():
    posterior = Model(GAMMA_MODEL).posterior(GAMMA_DATA, method="nuts")
    density = posterior["x"].pdf(12)
    assert abs(density - GAMMA_REFERENCE.pdf(12)) <= 2 * density.error < density
    with pytest.raises(InferenceError, match="no draw lies near"):
        posterior["x + exp(x)"].pdf(1e5)


def test_density_at_an_implicit_bound_is_the_one_sided_limit():
    density = Model("a ~ Exponential(1); b ~ Exponential(1)").posterior()["max(a, b) - min(a, b)"].pdf(0)
    assert abs(density - 1) <= density.error < 0.01  # the range is Exponential(1)


def test_groups_and_covariances_carry_errors():
    groups = Model("p ~ Beta(1, 1); k ~ Binomial(10, p)").posterior({"k": [3, 8], "g": ["a", "b"]}, by="g")
    reference = stats.beta([4, 9], [8, 3])
    pairs = [
        (groups.prob("p > 0.5"), reference.sf(0.5)),
        (groups["p"].median(), reference.median()),
        (groups.cov("p", "2 * p"), 2 * reference.var()),
    ]
    assert compute_error_ratios(pairs).max() <= 1
    assert all(result.error.max() < 1e-8 and result.method == "exact" for result, _ in pairs)


def test_arithmetic_gives_plain_numbers_and_indexing_keeps_errors():
    array = ArrayWithError([1.0, 2.0], [0.1, 0.2], "nuts")
    for plain in (array + 1, np.exp(array), array @ np.eye(2), np.concatenate([array, array]), array > 1):
        assert type(plain) is np.ndarray
    assert type(array[0] * 2) is float
    assert (array[1], array[1].error, array[1].method) == (2.0, 0.2, "nuts")
    assert repr(array) == "array([1., 2.])"
    for duplicate in (pickle.loads(pickle.dumps(array)), copy.deepcopy(array), array[:]):
        assert_array_equal(duplicate.error, [0.1, 0.2])
    assert pickle.loads(pickle.dumps(array[0])).error == 0.1
    array *= 2
    assert_array_equal(array, [2, 4])
    assert not hasattr(array, "error")


def test_sorting_in_place_discards_the_errors():
    array = ArrayWithError([2.0, 1.0], [0.2, 0.1])
    array.sort()
    assert_array_equal(array, [1, 2])
    assert not hasattr(array, "error")


def test_errors_of_a_region_and_of_a_conditional_expectation_cover_the_reference():
    marginal = Model(GAMMA_MODEL).posterior(GAMMA_DATA, method="quadrature")["x"]
    (region,) = marginal.regions(0.9)
    pairs = [
        *zip(region, find_shortest_interval(GAMMA_REFERENCE, 0.9)),
        (marginal.expect(lb=2, conditional=True), GAMMA_REFERENCE.expect(lb=2, conditional=True)),
    ]
    assert compute_error_ratios(pairs).max() <= 1
    assert max(result.error for result, _ in pairs) < 1e-3


def test_output_marks_sampled_figures_and_gives_their_errors():
    posterior = Model("a[6] ~ Normal(0, 1); f = a[0] * a[1] * a[2] + a[3] * a[4] * a[5]").posterior()
    summary = posterior.summary()
    marked_lines = [line.split()[0] for line in str(summary).splitlines() if "~" in line and "priors" not in line]
    assert marked_lines == ["f", "~"]
    variables = json.loads(summary.to_json())["variables"]
    assert_allclose(variables["f"]["median_error"], posterior["f"].median().error)
    assert variables["a[0]"]["upper_error"] < 1e-8


def test_time_limit_applies_to_the_analysis_and_to_each_query(monkeypatch):
    posterior = Model("a[6] ~ Normal(0, 1)").posterior(time_limit=1000)
    condition = "a[0] * a[1] + a[2] * a[3] * a[4] > 0"
    with monkeypatch.context() as patch:
        patch.setattr("posteriori.options.time", SimpleNamespace(monotonic=itertools.count(0, 600).__next__))
        with pytest.raises(InferenceError, match="time limit passed during the query of a.*time_limit=1000"):
            posterior.prob(condition)
        with pytest.raises(InferenceError, match="time limit passed during the analysis"):
            Model("b[7] ~ Normal(0, 3); y ~ Normal(sum(b), 1)").posterior(y=1, time_limit=1000)
    assert abs(posterior.prob(condition) - 0.5) < 0.02
