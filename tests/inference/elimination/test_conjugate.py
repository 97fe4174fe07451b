"""Tests of conjugate updates against SciPy's closed forms, by exact elimination and by quadrature."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from posteriori import Model

COUNTS = np.array([3, 1, 4, 2])
DURATIONS = np.array([0.7, 2.2, 1.1, 0.3])
EXPOSURES = np.array([1.0, 0.5, 2.0, 1.5])
FLAGS = np.array([0, 1, 0, 0])
CONJUGATE_CASES = [  # model text, observations, and SciPy's prior, likelihood and posterior
    (
        "Beta(2, 3); y ~ Binomial(5, t)",
        COUNTS,
        stats.beta(2, 3),
        lambda t: stats.binom.pmf(COUNTS, 5, t),
        stats.beta(12, 13),
    ),
    ("Uniform(0, 1); y ~ Bernoulli(t)", FLAGS, stats.uniform(), lambda t: t * (1 - t) ** 3, stats.beta(2, 4)),
    ("Beta(2, 3); y ~ Geometric(t)", COUNTS, stats.beta(2, 3), lambda t: stats.geom.pmf(COUNTS, t), stats.beta(6, 9)),
    (
        "Gamma(2, 4); y ~ Poisson(t * h)",
        COUNTS,
        stats.gamma(2, scale=1 / 4),
        lambda t: stats.poisson.pmf(COUNTS, t * EXPOSURES),
        stats.gamma(12, scale=1 / 9),
    ),
    (
        "Exponential(1); y ~ Censored(Exponential(t), right=flag)",
        DURATIONS,
        stats.expon(),
        lambda t: t**3 * np.exp(-t * DURATIONS.sum()),
        stats.gamma(4, scale=1 / 5.3),
    ),
    (
        "InverseGamma(3, 2); y ~ Normal(1, var=t)",
        DURATIONS,
        stats.invgamma(3, scale=2),
        lambda t: stats.norm.pdf(DURATIONS, 1, t**0.5),
        stats.invgamma(5, scale=2 + ((DURATIONS - 1) ** 2).sum() / 2),
    ),
    ("Pareto(3, 1); y ~ Uniform(0, t)", DURATIONS, stats.pareto(3), lambda t: t**-4, stats.pareto(7, scale=2.2)),
    (
        "Normal(0, 1); y ~ LogNormal(t, 0.5)",
        DURATIONS,
        stats.norm(),
        lambda t: stats.lognorm.pdf(DURATIONS, 0.5, scale=np.exp(t)),
        stats.norm(4 * np.log(DURATIONS).sum() / 17, 17**-0.5),
    ),
]


@pytest.mark.parametrize(
    ("text", "y", "prior", "likelihood", "reference"), CONJUGATE_CASES, ids=[case[0] for case in CONJUGATE_CASES]
)
@pytest.mark.parametrize("method", [None, "quadrature"])
def test_conjugate_posterior_and_evidence_match_scipy(text, y, prior, likelihood, reference, method):
    """The reference evidence is prior * likelihood / posterior, which has the same value at every point."""
    posterior = Model.parse(f"t ~ {text}").posterior({"y": y, "h": EXPOSURES, "flag": FLAGS}, method=method)
    t, median = posterior["t"], reference.median()
    assert posterior.method == (method or "exact")
    assert_allclose(
        [t.mean(), t.std(), *t.interval(0.9), posterior.log_evidence],
        [
            reference.mean(),
            reference.std(),
            *reference.interval(0.9),
            np.log(prior.pdf(median) * np.prod(likelihood(median)) / reference.pdf(median)),
        ],
        rtol=1e-6 if method else 1e-10,
    )


def test_dirichlet_with_named_outcomes_matches_scipy():
    posterior = Model.parse('p ~ Dirichlet([1, 2, 3]); c ~ Categorical({"a": p[0], "b": p[1], "c": p[2]})').posterior(
        {"c": list("aabca")}
    )
    reference = stats.dirichlet([4, 3, 4])
    assert_allclose([posterior["p"].mean(), posterior["p"].var()], [reference.mean(), reference.var()])
