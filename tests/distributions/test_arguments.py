"""Tests of distribution calls as users write them: alternative parameterizations and invalid arguments."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from posteriori import distributions
from posteriori.compiler.graph.node import Node, constant, make_data_leaf
from posteriori.compiler.runtime.program import evaluate
from posteriori.errors import ModelError

STANDARD_NORMAL = distributions.Normal(0, 1)


def construct_distribution(name, *positional, **keywords):
    """Construct the distribution `name`, converting plain numbers and lists to constant nodes."""

    def convert_argument(value):
        if isinstance(value, list) and any(isinstance(item, distributions.Distribution) for item in value):
            return [*map(convert_argument, value)]
        return value if isinstance(value, distributions.Distribution | Node) else constant(value)

    return distributions.build_distribution(
        name, [*map(convert_argument, positional)], {key: convert_argument(value) for key, value in keywords.items()}
    )


@pytest.mark.parametrize(
    ("name", "positional", "keywords", "mean", "variance"),
    [
        ("Normal", [], {"sd": 2, "mean": 1}, 1, 4),
        ("Normal", [1], {"var": 4}, 1, 4),
        ("Normal", [1], {"precision": 4}, 1, 0.25),
        ("LogNormal", [], {"mean": 3, "sd": 2}, 3, 4),
        ("Exponential", [], {"mean": 200}, 200, 40_000),
        ("Exponential", [], {"scale": 2}, 2, 4),
        ("Gamma", [2], {"scale": 5}, 10, 50),
        ("Gamma", [2], {"mean": 10}, 10, 50),
        ("Gamma", [], {"mean": 3, "var": 2}, 3, 2),
        ("InverseGamma", [], {"mean": 3, "sd": 2}, 3, 4),
        ("Beta", [], {"mean": 0.3, "sd": 0.1}, 0.3, 0.01),
        ("Beta", [], {"mean": 0.3, "concentration": 20}, 0.3, 0.01),
        ("Binomial", [8], {"logit": 0}, 4, 2),
        ("Poisson", [], {"mean": 3}, 3, 3),
        ("Geometric", [], {"mean": 4}, 4, 12),
        ("NegativeBinomial", [3], {"sd": 2}, 3, 4),
        ("MultivariateNormal", [[1, 2]], {"sd": 3}, [1, 2], [9, 9]),
        ("MultivariateNormal", [0], {"sd": [2, 1], "corr": [[1, 0.3], [0.3, 1]]}, [0, 0], [4, 1]),
        ("MultivariateNormal", [0], {"precision": [[2, 1], [1, 1]]}, [0, 0], [1, 2]),
        ("Mixture", [[0.5, 0.5], [0, 2]], {}, 1, 1),
        ("Mixture", [[0.5, 0.5]], {"components": [2, STANDARD_NORMAL]}, 1, 1.5),
        ("Truncated", [distributions.Flat()], {"lower": 0, "upper": 6}, 3, 3),
        ("Censored", [STANDARD_NORMAL], {"right": 1}, 0, 1),
    ],
)
def test_each_parameterization_has_the_expected_moments(name, positional, keywords, mean, variance):
    distribution = construct_distribution(name, *positional, **keywords)
    assert_allclose(evaluate(distribution.expectation()).ravel(), mean, rtol=1e-13)
    assert_allclose(evaluate(distribution.variance()).ravel(), variance, rtol=1e-13)


@pytest.mark.parametrize(
    ("name", "endpoints"),
    [
        *((name, [-3, 8]) for name in ("Normal", "Uniform", "Cauchy", "Laplace", "Logistic", "Gumbel")),
        *((name, [2, 90]) for name in ("LogNormal", "LogUniform", "Weibull", "Pareto", "InverseGamma", "HalfStudentT")),
        *(("Gamma", endpoints) for endpoints in ([2, 90], [1e-9, 1e3], [999.99, 1000.01])),
        *(
            ("Beta", endpoints)
            for endpoints in ([0.2, 0.6], [1e-9, 1e-7], [1e-6, 0.999], [0.4999, 0.5001], [0.9, 0.9999])
        ),
        *(("NegativeBinomial", endpoints) for endpoints in ([0, 9], [2, 30], [500, 9000])),
        *(("DiscreteUniform", endpoints) for endpoints in ([1, 6], [0, 17], [0, 18], [10, 500])),
    ],
)
def test_between_sets_the_central_90_percent_interval(name, endpoints):
    quantiles = construct_distribution(name, between=endpoints).quantile(constant([0.05, 0.95]))
    assert_allclose(evaluate(quantiles).ravel(), endpoints, rtol=1e-9)


def test_between_accepts_endpoints_from_the_data():
    endpoints = make_data_leaf("ends", shape=(2,))
    actual = evaluate(
        construct_distribution("Gamma", between=endpoints).quantile(constant([0.05, 0.95])),
        {endpoints: np.reshape([2, 9], (2, 1, 1, 1))},
    )
    assert_allclose(actual.ravel(), [2, 9], rtol=1e-12)


@pytest.mark.parametrize(
    ("name", "positional", "keywords", "message"),
    [
        ("Nromal", [0, 1], {}, "Did you mean Normal"),
        ("Normal", [0], {}, "missing its sd"),
        ("Normal", [], {}, "missing its mean and sd"),
        ("Normal", [0, 1, 2], {}, "takes 2 arguments, not 3"),
        ("Flat", [0], {}, "takes no arguments"),
        ("Normal", [0, 1], {"mean": 1}, "mean of Normal is given twice"),
        ("Normal", [0, 1], {"var": 1}, "cannot take mean, sd and var together"),
        ("Normal", [0], {"var": 1, "precision": 1}, "cannot take mean, var and precision together"),
        ("Normal", [0], {"between": [0, 1]}, "cannot take mean and between together"),
        ("Normal", [0], {"var": -4}, "var of Normal must be positive, not -4"),
        ("Normal", [STANDARD_NORMAL, 1], {}, "mean of Normal must be a scalar"),
        ("Normal", [[0, 1], [1, 2, 3]], {}, "sizes of the parameters"),
        ("Gamma", [2], {"scael": 1}, "Did you mean scale"),
        ("Gamma", [], {"between": [-1, 2]}, "must be positive"),
        ("Normal", [], {"between": [2, 1]}, "lower bound below"),
        ("Normal", [], {"between": [1, 2, 3]}, "two numbers"),
        ("Beta", [], {"between": [0.5, 2]}, "between 0 and 1"),
        ("Beta", [], {"between": make_data_leaf("ends", shape=(2,))}, "two constant numbers"),
        ("Beta", [], {"mean": 0.5, "sd": 0.6}, "no Beta has that mean and sd"),
        ("HalfStudentT", [], {"between": [1, 2]}, "too narrow"),
        ("NegativeBinomial", [], {"between": [99, 101]}, "no NegativeBinomial has"),
        ("Categorical", [0.5], {}, "must be a list of numbers, but is a scalar"),
        ("MultivariateNormal", [[0, 0], [1, 1]], {}, "must be a square matrix"),
        ("MultivariateNormal", [[0, 0], np.eye(3)], {}, "sizes of the parameters"),
        ("MultivariateNormal", [0], {"sd": [1, -1], "corr": np.eye(2)}, "sd of MultivariateNormal must be positive"),
        ("MultivariateNormal", [0], {"sd": 1, "corr": 2 * np.eye(2)}, "diagonal"),
        ("LKJ", [2.5, 1], {}, "constant integer"),
        ("Mixture", [[0.5, 0.5], [STANDARD_NORMAL]], {}, "2 weights for 1 components"),
        ("Mixture", [[0.5, 0.5], STANDARD_NORMAL], {}, "must be a list"),
        ("Mixture", [[0.5, 0.5], [STANDARD_NORMAL, distributions.Flat()]], {}, "improper"),
        ("Truncated", [3, 0], {}, "must be a distribution"),
        ("Truncated", [STANDARD_NORMAL], {}, "needs lower or upper"),
        ("Truncated", [distributions.Dirichlet(constant([1, 1])), 0], {}, "univariate"),
        ("Censored", [distributions.Flat()], {"right": 1}, "needs a cdf"),
        ("Censored", [STANDARD_NORMAL], {"rigth": 1}, "Did you mean right"),
    ],
)
def test_invalid_arguments_raise_model_error(name, positional, keywords, message):
    with pytest.raises(ModelError, match=message):
        construct_distribution(name, *positional, **keywords)


@pytest.mark.parametrize(
    ("name", "argument", "rank"),
    [
        ("Normal", 1, 0),
        ("Normal", "between", 1),
        ("Normal", 7, 0),
        ("Multinomial", 1, 1),
        ("MultivariateNormal", "sd", 1),
        ("MultivariateNormal", 1, 2),
        ("Mixture", 0, 1),
        ("Truncated", 1, 0),
        ("Unheard", 0, 0),
    ],
)
def test_parameter_rank_by_position_or_keyword(name, argument, rank):
    assert distributions.get_parameter_rank(name, argument) == rank
