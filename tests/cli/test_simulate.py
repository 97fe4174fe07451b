"""`posteriori simulate` prints draws from the prior predictive distribution."""

import numpy as np
import pytest
from scipy import stats


def test_draws_follow_the_prior_predictive_distribution(run_cli_json):
    draws = run_cli_json("simulate", "-e", "p ~ Beta(1, 1); k ~ Binomial(n, p)", "--set", "n=4", "-n", 4000)["draws"]
    # BetaBinomial(4, 1, 1) is uniform on 0 to 4.
    assert stats.chisquare(np.bincount([draw["k"] for draw in draws])).pvalue > 1e-6


def test_factor_levels_are_named_by_label(run_cli_json):
    output = run_cli_json("simulate", "-e", "a[g] ~ Normal(0, 1); y ~ Normal(a[g], 1e-9)", "-", stdin="g\n7\n3\n7\n")
    draw = output["draws"][0]
    assert [draw["a[7]"], draw["a[3]"]] == pytest.approx([draw["y[2]"], draw["y[1]"]], abs=1e-7)
