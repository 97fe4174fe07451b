"""The contract that every registered engine satisfies, and the effect of an engine's declared properties on a fit."""

from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

from posteriori import InferenceError, Model
from posteriori.errors import EngineFailure
from posteriori.inference.engines.base import EngineResult
from posteriori.inference.engines.registry import ENGINES, IMPORTANCE_SAMPLING, register_engine

MODEL_TEXT = "rate ~ LogNormal(0, 1); y ~ Poisson(rate + 1)"
COUNTS = np.array([3, 5, 2, 4, 6])
MIN_REPLICATE_COUNT = 16
# The allowed error as a multiple of the reported 95% error bound. Twice the bound has a false-alarm rate of 1e-4.
ERROR_BOUND_MULTIPLE = 2


def integrate_posterior(function):
    def integrand(rate):
        return function(rate) * stats.lognorm.pdf(rate, 1) * stats.poisson.pmf(COUNTS, rate + 1).prod()

    return integrate.quad(integrand, 0, 40, points=[1, 3, 6], epsabs=0, epsrel=1e-11)[0]


@pytest.fixture(autouse=True)
def restore_registry():
    with patch.dict(ENGINES):
        yield


@pytest.fixture(params=list(ENGINES))
def engine(request):
    return ENGINES[request.param]


def fit_and_record_result(engine, **options):
    """Fit with a registered copy of `engine`, and return the posterior and the engine's first result."""
    results = []

    def solve(target, tolerance):
        results.append(engine.solve(target, tolerance))
        return results[-1]

    name = f"copy {len(ENGINES)}"
    register_engine(engine._replace(name=name, solve=solve, priority=None))
    posterior = Model(MODEL_TEXT).posterior(y=COUNTS, method=name, **options)
    assert posterior.method == name
    return posterior, results[0]


def make_failing_engine(name, **properties):
    def solve(target, tolerance):
        return EngineResult.from_failure(1, EngineFailure("a test failure", "Apply a test fix."))

    return register_engine(IMPORTANCE_SAMPLING._replace(name=name, solve=solve, **properties))


def test_error_bound_covers_the_mean_and_sd(engine):
    posterior, result = fit_and_record_result(engine)
    evidence = integrate_posterior(lambda rate: 1)
    mean = integrate_posterior(lambda rate: rate) / evidence
    sd = np.sqrt(integrate_posterior(lambda rate: (rate - mean) ** 2) / evidence)
    assert not result.failures
    assert result.error[0] <= result.error_bound[0] <= engine.get_default_tolerance(1)
    allowed_error = ERROR_BOUND_MULTIPLE * posterior.error
    assert_allclose([posterior["rate"].mean(), posterior["rate"].std()], [mean, sd], rtol=0, atol=allowed_error * sd)
    assert_allclose(posterior.log_evidence, np.log(evidence), rtol=0, atol=allowed_error)


def test_points_have_the_declared_structure(engine):
    _, result = fit_and_record_result(engine)
    assert_allclose(sum(block.weights.sum() for block in result.point_blocks), 1)
    assert not (engine.has_cheap_evidence and np.isnan(result.log_mass[0]))
    for block in result.point_blocks:
        assert block.get_coordinates(slice(None)).shape == (1, *block.weights.shape)
        assert block.segment_ids.shape == block.weights.shape[1:]
        assert (block.embedded_rule_ratio is None) == engine.is_stochastic
        assert not engine.is_stochastic or block.weights.shape[1] >= MIN_REPLICATE_COUNT


def test_same_seed_gives_the_same_points(engine):
    first, second = (fit_and_record_result(engine, seed=3)[1].point_blocks[0] for _ in range(2))
    assert_array_equal(first.get_coordinates(slice(None)), second.get_coordinates(slice(None)))
    assert_array_equal(first.weights, second.weights)


def test_improper_posterior_is_reported(engine):
    with pytest.raises(InferenceError, match="improper"):
        Model("x ~ Flat(); y ~ Bernoulli(logistic(x))").posterior(y=[1, 1], method=engine.name)


def test_failure_of_a_selected_engine_gives_its_reason_and_fix():
    make_failing_engine("failing", priority=None)
    with pytest.raises(InferenceError, match=r"(?s)failing: a test failure.*Apply a test fix"):
        Model(MODEL_TEXT).posterior(y=COUNTS, method="failing")


def test_fit_continues_with_the_next_engine_after_a_failure():
    make_failing_engine("failing", priority=0)
    assert Model(MODEL_TEXT).posterior(y=COUNTS).method == "quadrature"


def test_engine_with_the_lowest_priority_value_is_used_by_default():
    register_engine(IMPORTANCE_SAMPLING._replace(name="preferred", priority=0))
    assert Model(MODEL_TEXT).posterior(y=COUNTS).method == "preferred"


def test_engine_is_not_run_above_its_max_dimension():
    make_failing_engine("failing", priority=None, max_dimension=0)
    with pytest.raises(InferenceError, match="remain, and the maximum is 0"):
        Model(MODEL_TEXT).posterior(y=COUNTS, method="failing")


def test_exception_in_an_engine_is_not_hidden_by_the_next_engine():
    register_engine(IMPORTANCE_SAMPLING._replace(name="faulty", solve=lambda target, tolerance: 1 // 0, priority=0))
    with pytest.raises(ZeroDivisionError):
        Model(MODEL_TEXT).posterior(y=COUNTS)


@pytest.mark.parametrize("name", ["nuts", "exact"])
def test_duplicate_name_is_rejected(name):
    with pytest.raises(ValueError, match="already registered"):
        make_failing_engine(name)
