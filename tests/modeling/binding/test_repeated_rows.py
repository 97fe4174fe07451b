"""Frequency weights give the answers of repeated rows, also where each row has a latent variable."""

import pickle

import numpy as np
import pytest
from scipy import stats

from posteriori import DataError, Model, load

# Marginally, y ~ Normal(m, 5).
MODEL = Model.parse("m ~ Normal(0, 10); e[row] ~ Normal(m, 3); y ~ Normal(e, 4)")
DATA = {"y": [1.0, 7.0, 4.0, -2.0], "n": [2, 3, 0, 1]}


def compute_expected_mean(y, n):
    return np.dot(y, n) / 25 / (0.01 + sum(n) / 25)


def test_posterior_and_evidence_match_the_marginal_model():
    posterior, y = MODEL.posterior(DATA, counts="n"), np.repeat(DATA["y"], DATA["n"])
    assert posterior["m"].mean() == pytest.approx(compute_expected_mean(**DATA))
    assert posterior.log_evidence == pytest.approx(stats.multivariate_normal(cov=100 + 25 * np.eye(6)).logpdf(y))
    assert posterior["e"].mean().shape == (6,)


def test_update_after_pickling_or_saving_counts_the_new_rows(tmp_path):
    posterior = MODEL.posterior(DATA, counts="n")
    posterior.save(tmp_path / "counted.posterior")
    expected = compute_expected_mean([*DATA["y"], 9], [*DATA["n"], 4])
    for restored in (posterior, pickle.loads(pickle.dumps(posterior)), load(tmp_path / "counted.posterior")):
        assert restored.update({"y": [9], "n": [4]}, counts="n")["m"].mean() == pytest.approx(expected)


def test_groups_and_maximum_likelihood_count_rows():
    groups = MODEL.posterior({**DATA, "g": list("aabb")}, by="g", counts="n")
    expected = [compute_expected_mean([1, 7], [2, 3]), compute_expected_mean([-2], [1])]
    assert groups["m"].mean() == pytest.approx(expected)
    assert MODEL.mle(DATA, counts="n")["m"] == pytest.approx(21 / 6)


def test_leave_one_out_equals_that_of_repeated_rows():
    expected = MODEL.posterior(y=np.repeat(DATA["y"], DATA["n"])).loo()
    assert MODEL.posterior(DATA, counts="n").loo().score == pytest.approx(expected.score)


def test_sum_over_counted_rows_has_independent_terms():
    posterior = Model.parse("z[row] ~ Bernoulli(0.5); y ~ Normal(z, 1)").posterior(y=[0.5, 0.5], n=[3, 6], counts="n")
    assert posterior["sum(z)"].var() == pytest.approx(9 / 4)


@pytest.mark.parametrize(("counts", "message"), [([1, 1.5], "non-negative integers"), ([1, 1e9], "exceeds the limit")])
def test_counts_that_cannot_be_repeated_raise(counts, message):
    with pytest.raises(DataError, match=message):
        MODEL.posterior(y=[1, 2], n=counts, counts="n")
