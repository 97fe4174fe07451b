"""An observed formula is solved for a variable that has one level for each row."""

import numpy as np
import pytest
from scipy import stats

from posteriori import Model, ModelError

MODEL = Model.parse("m ~ Normal(0, 1); a[g] ~ Normal(m, 1); y = exp(a[g] + x)")
X, Y = np.array([0.2, -0.1, 0.4]), np.array([1.5, 4.0, 0.7])


def test_one_row_for_each_level_is_a_change_of_variables():
    posterior, expected_a = MODEL.posterior(g=list("cab"), x=X, y=Y), np.log(Y) - X
    assert posterior["m"].mean() == pytest.approx(expected_a.sum() / 4)
    assert posterior["a"].mean() == pytest.approx(expected_a)
    expected_log_evidence = stats.multivariate_normal(cov=1 + np.eye(3)).logpdf(expected_a) - np.log(Y).sum()
    assert posterior.log_evidence == pytest.approx(expected_log_evidence)


def test_repeated_level_raises():
    with pytest.raises(ModelError, match="cannot be solved"):
        MODEL.posterior(g=list("aab"), x=X, y=Y)
