"""The files in tests/saved, written by earlier releases, still load and update correctly.

A failure here means that users' files will not load either: see "Later releases" in docs/saved-format.md.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

from posteriori import Model, load
from tests.saved.write import REFERENCE_FILES
from tests.support.saved_files import REFERENCE_DIRECTORY


def load_reference(stem):
    return load(REFERENCE_DIRECTORY / f"{stem}.posterior")


@pytest.mark.parametrize("stem", REFERENCE_FILES)
def test_updated_reference_file_matches_a_new_fit(stem):
    model_text, fit_arguments, new_rows = REFERENCE_FILES[stem]
    latent_name = model_text[0]
    actual = load_reference(stem).update(new_rows)
    expected = Model.parse(model_text).posterior(**fit_arguments).update(new_rows)
    assert_allclose(actual[latent_name].mean(), expected[latent_name].mean(), rtol=2e-6)
    assert_allclose(actual.log_evidence, expected.log_evidence, atol=2e-6)


def test_poisson_file_matches_the_conjugate_posterior():
    assert load_reference("counts").update(k=5)["r"].mean() == pytest.approx(14 / 4)  # the mean of Gamma(14, 4)


def test_regression_file_matches_ridge_regression():
    design = np.array([[1, -1], [1, 0], [1, 1], [1, 2]])  # mean(x) is frozen at 2
    y = np.array([1, 3, 4, 7])
    coefficients = np.linalg.solve(design.T @ design + np.eye(2) / 100, design.T @ y)
    prior_predictive = stats.multivariate_normal(cov=100 * design @ design.T + np.eye(4))
    posterior = load_reference("line").update(x=4, y=7)
    assert posterior["b"].mean() == pytest.approx(coefficients[1])
    assert posterior.log_evidence == pytest.approx(prior_predictive.logpdf(y))


def test_file_with_rows_matches_scipy_quadrature():
    def compute_joint_density(m):
        return stats.norm.pdf(m, 0, 30) * stats.cauchy.pdf([9.0, 8.6, 9.4, 9.1], m, 0.2).prod()

    evidence = np.exp(load_reference("rows").update(y=9.1).log_evidence)
    assert evidence == pytest.approx(integrate.quad(compute_joint_density, -20, 40, points=[9])[0], rel=1e-6)


def test_file_with_groups_matches_the_conjugate_posteriors():
    groups = load_reference("groups")
    expected_means = {"north": 6 / 15, "007": 4 / 10}  # (2 + sum(k)) / (5 + sum(n))
    assert dict(zip(groups.groups, groups["p"].mean())) == pytest.approx(expected_means)
