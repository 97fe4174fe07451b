"""`explain` shows a correct derivation of the posterior, with the numbers from the data substituted."""

import json
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from posteriori import Model


def explain_fit(model_text, data=None, **options):
    """Return the explanation of a fit on one line, with whitespace collapsed."""
    return " ".join(str(Model.parse(model_text).posterior(data, **options).explain()).split())


@pytest.mark.parametrize(
    ("model_text", "data", "expected"),
    [
        ("p ~ Uniform(0, 1); k ~ Binomial(10, p)", {"k": 7}, "Beta(a=1 + 7, b=1 + 3) = Beta(a=8, b=4)"),
        ("r ~ Exponential(2); y ~ Poisson(r * t)", {"y": [3, 4], "t": [1, 2.5]}, "Gamma(shape=1 + 7, rate=2 + 3.5)"),
        ("v ~ InverseGamma(2, 1); x ~ Normal(0, var=v)", {"x": [3, 4]}, "(shape=2 + 1, scale=1 + 12.5)"),
        ("t ~ Pareto(2, 1); x ~ Uniform(0, t)", {"x": [3, 4.5]}, "Pareto(shape=2 + 2, minimum=4.5)"),
        ("p ~ Dirichlet([1, 1, 1]); k ~ Categorical(p)", {"k": [0, 1, 1]}, "[1, 1, 1] + [1, 2, 0]"),
        ("p[g] ~ Beta(1, 2); k ~ Binomial(9, p[g])", {"g": ["u", "v"], "k": [3, 4]}, 'p["u"] ~ Beta(a=1 + 3, b=2 + 6)'),
        ("m ~ Normal(20, 10); y ~ Normal(m, 2)", {"y": [21, 23]}, "(0.01 * 20 + 0.5 * 22) / 0.51 = 21.9608"),
        ("m ~ Normal(0, 1); q ~ Normal(3, 2); y ~ Normal(m, 1)", {"y": 1}, "keeps its prior: Normal(mean=3, sd=2)"),
        ("t ~ Uniform(0, 1); x ~ Uniform(0, t)", {"x": [0.5, 0.2]}, "-2 * log(t), plus a constant t lies between 0.5"),
        (
            "m ~ Normal(0, 1); s ~ HalfNormal(1); y ~ Normal(m, s)",
            {"y": [1, 2]},
            "given s, the posterior of m is Normal",
        ),
        ("m ~ Normal(0, 1); u = 2 * m; y ~ Cauchy(u, 1)", {"y": 1}, "p(m | y) is proportional to p(m) p(y | m)"),
    ],
)
def test_explanation_contains_the_textbook_derivation(model_text, data, expected):
    assert expected in explain_fit(model_text, data)


def test_marginalized_per_row_variable_is_not_reported_as_uninformed():
    explanation = explain_fit("z[row] ~ Bernoulli(0.3); y ~ Normal(z, 1)", {"y": [0, 1]})
    assert "z summed out" in explanation
    assert "nothing observed" not in explanation


def test_forced_quadrature_is_not_explained_as_conjugate():
    explanation = explain_fit("p ~ Beta(1, 1); k ~ Binomial(10, p)", {"k": 7}, method="quadrature")
    assert "p (1 dimension) integrated by adaptive quadrature" in explanation
    assert "conjugate" not in explanation


@pytest.mark.parametrize(
    ("model_text", "reference_density"),
    [
        ("t ~ Density(t^2, 0, 1); y ~ Geometric(t)", lambda t: t**2 * stats.geom(t).pmf(3)),
        ("t ~ Uniform(0, 1); y ~ Poisson(2 - t)", lambda t: stats.poisson(2 - t).pmf(3)),
        ("t ~ Uniform(0, 1); y ~ Exponential(1 / (1 + t))", lambda t: stats.expon(scale=1 + t).pdf(3)),
        ("t ~ Uniform(0, 1); y ~ Poisson(exp(-(t - 2)^2))", lambda t: stats.poisson(np.exp(-((t - 2) ** 2))).pmf(3)),
        ("t ~ Uniform(0, 1); y ~ Poisson(5 - (-t + 1) / 2)", lambda t: stats.poisson(5 - (1 - t) / 2).pmf(3)),
    ],
)
def test_printed_log_density_matches_scipy_up_to_a_constant(model_text, reference_density):
    formula = re.search("log density is (.*), plus", explain_fit(model_text, {"y": 3}))[1]
    t = np.array([0.2, 0.5, 0.9])
    log_density = eval(formula.replace("^", "**"), {**vars(np), "t": t})
    assert_allclose(np.diff(log_density), np.diff(np.log(reference_density(t))), rtol=1e-4)


def test_product_with_a_reciprocal_is_printed_as_a_quotient():
    posterior = Model.parse("s ~ HalfNormal(3); y ~ Exponential(rate=1 / s)").posterior({"y": [1.5, 2.0, 4.0]})
    assert "7.5 / s" in str(posterior.explain())


def test_discrete_latent_variable_is_explained_by_a_bayes_rule_table():
    posterior = Model.parse("ill ~ Bernoulli(0.01); flag ~ Bernoulli([0.05, 0.9][ill])").posterior({"flag": 1})
    row = json.loads(posterior.explain().to_json())["ill"]["1"]
    assert row == pytest.approx({"prior": 0.01, "likelihood": 0.9, "product": 0.009, "posterior": 0.009 / 0.0585})


def test_grouped_fit_explains_the_first_successful_group():
    explanation = explain_fit("p ~ Beta(1, 1); k ~ Binomial(20, p)", {"k": [30, 5], "shop": ["u", "v"]}, by="shop")
    assert "where shop is v" in explanation
    assert "Beta(a=6, b=16)" in explanation
