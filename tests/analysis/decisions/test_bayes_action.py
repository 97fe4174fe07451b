"""The Bayes action and the expected value of perfect information match enumeration, in the newsvendor problem."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from posteriori import Model


def build_loss_expressions(stocks):
    return {stock: f"{stock} - 3 * min(demand, {stock})" for stock in stocks.tolist()}


def compute_loss_table(stocks, demands):
    """Return the losses, with shape (stock count, demand count), when a unit costs 1 and sells for 3."""
    return stocks[:, None] - 3 * np.minimum(demands, stocks[:, None])


def test_decision_under_gamma_poisson_demand_matches_enumeration():
    stocks = np.arange(8, 14)
    demands = np.arange(200)
    probabilities = stats.nbinom.pmf(demands, 20, 2 / 3)
    losses = compute_loss_table(stocks, demands)
    expected_losses = losses @ probabilities
    posterior = Model.parse("rate ~ Gamma(20, 2); demand ~ Poisson(rate)").posterior()
    decision = posterior.decide(build_loss_expressions(stocks))
    assert_allclose(list(decision.expected_loss.values()), expected_losses, rtol=1e-6)
    assert decision.action == stocks[expected_losses.argmin()]
    assert decision.value_of_information == pytest.approx(
        expected_losses.min() - losses.min(0) @ probabilities, rel=1e-6
    )


def test_decision_among_many_actions_matches_enumeration():
    stocks = np.arange(130)
    demands = np.arange(131)
    probabilities = stats.binom.pmf(demands, 130, 0.5)
    losses = compute_loss_table(stocks, demands)
    expected_losses = losses @ probabilities
    decision = Model.parse("demand ~ Binomial(130, 0.5)").posterior().decide(build_loss_expressions(stocks))
    assert decision.action == expected_losses.argmin()
    assert decision.value_of_information == pytest.approx(expected_losses.min() - losses.min(0) @ probabilities)
