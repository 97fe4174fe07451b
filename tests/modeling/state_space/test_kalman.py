"""Tests of linear-Gaussian state-space models against dense Gaussian conditioning. All data are simulated."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

from posteriori import Model, PosterioriError

TRACKING_MODEL = """
    v[row] ~ Normal(prev(v, Normal(0, 10)), 0.3 * sqrt(dt))
    pos = prev(pos, Normal(0, 100)) + v * dt
    gps ~ Normal(pos, 5)
    radar ~ Normal(v, 0.5)
"""
LOCAL_LEVEL_MODEL = "x[row] ~ Normal(prev(x, Normal(0, 3)), q); y ~ Normal(x, s)"


class DenseGaussianModel:
    """A reference model in which every quantity is an affine function of independent standard normal variables.

    A quantity is a vector of coefficients: the constant term first, and then one for each normal variable.
    """

    def __init__(self, size):
        self.basis = iter(np.eye(size + 1))
        self.one = next(self.basis)
        self.observed = []
        self.values = []

    def add_normal(self, mean, sd):
        """Return a new quantity that is normal around `mean`, which is a number or another quantity."""
        return mean * (1 if np.ndim(mean) else self.one) + sd * next(self.basis)

    def observe(self, mean, sd, value):
        if not np.isnan(value):
            self.observed.append(self.add_normal(mean, sd))
            self.values.append(value)

    @property
    def log_evidence(self):
        observed = np.array(self.observed)
        return stats.multivariate_normal(observed[:, 0], observed[:, 1:] @ observed[:, 1:].T).logpdf(self.values)

    def compute_posterior(self, quantities):
        """Return the mean and covariance of `quantities`, conditional on the observations."""
        observed, x = np.array(self.observed), np.atleast_2d(quantities)
        gain = np.linalg.solve(observed[:, 1:] @ observed[:, 1:].T, observed[:, 1:] @ x[:, 1:].T).T
        residual = x[:, 1:] - gain @ observed[:, 1:]
        return x[:, 0] + gain @ (self.values - observed[:, 0]), residual @ residual.T

    def assert_matches(self, marginal, quantities, rtol=1e-8):
        mean, cov = self.compute_posterior(quantities)
        assert_allclose(np.ravel(marginal.mean()), mean, rtol=rtol, atol=1e-9)
        assert_allclose(np.ravel(marginal.var()), np.diag(cov), rtol=rtol, atol=1e-12)


def simulate_track(row_count, seed=0):
    rng = np.random.default_rng(seed)
    dt = rng.uniform(0.5, 2, row_count)
    v = np.cumsum(rng.normal(0, 0.3, row_count)) + 2
    gps = np.cumsum(v * dt) + rng.normal(0, 5, row_count)
    radar = v + rng.normal(0, 0.5, row_count)
    gps[rng.random(row_count) < 0.3] = np.nan
    radar[rng.random(row_count) < 0.5] = np.nan
    return {"dt": dt, "gps": gps, "radar": radar}


def build_tracking_reference(data, future_steps=()):
    """Return the dense version of `TRACKING_MODEL`, with its velocities and positions."""
    reference = DenseGaussianModel(4 * (len(data["dt"]) + len(future_steps)) + 2)
    v = [reference.add_normal(0, 10)]
    pos = [reference.add_normal(0, 100)]
    for dt, gps, radar in [*zip(*data.values()), *((dt, np.nan, np.nan) for dt in future_steps)]:
        v.append(reference.add_normal(v[-1], 0.3 * math.sqrt(dt)))
        pos.append(pos[-1] + v[-1] * dt)
        reference.observe(pos[-1], 5, gps)
        reference.observe(v[-1], 0.5, radar)
    return reference, np.array(v[1:]), np.array(pos[1:])


def build_local_level_reference(y, q, s):
    """Return the dense version of `LOCAL_LEVEL_MODEL`, with its states."""
    reference = DenseGaussianModel(2 * len(y) + 1)
    x = [reference.add_normal(0, 3)]
    for value in y:
        x.append(reference.add_normal(x[-1], q))
        reference.observe(x[-1], s, value)
    return reference, np.array(x[1:])


def simulate_random_walk(row_count, seed=1):
    rng = np.random.default_rng(seed)
    return np.cumsum(rng.normal(size=row_count)) + rng.normal(0, 0.7, row_count)


@pytest.fixture(scope="module")
def tracking_fit():
    data = simulate_track(30)
    return Model.parse(TRACKING_MODEL).posterior(data), *build_tracking_reference(data)


def test_two_sensors_with_missing_values_and_uneven_steps_match_the_reference(tracking_fit):
    posterior, reference, v, pos = tracking_fit
    assert posterior.method == "exact"
    assert_allclose(posterior.log_evidence, reference.log_evidence, rtol=1e-10)
    reference.assert_matches(posterior["v"], v)
    reference.assert_matches(posterior["pos"], pos)
    assert_allclose(posterior.map()["pos"], reference.compute_posterior(pos)[0], rtol=1e-8)


def test_expressions_across_rows_match_the_reference(tracking_fit):
    posterior, reference, v, pos = tracking_fit
    reference.assert_matches(posterior["pos[-1] - pos[3] + 2 * v[10]"], pos[-1] - pos[3] + 2 * v[10])
    reference.assert_matches(posterior["mean(v)"], v.mean(0))
    reference.assert_matches(posterior["pos + 5 * v"], pos + 5 * v)
    reference.assert_matches(posterior["v - prev(v, 0)"], np.diff(v, axis=0, prepend=0))
    reference.assert_matches(posterior["pos - pos[4]"], pos - pos[4])
    reference.assert_matches(posterior["cumsum(v)"], v.cumsum(0))
    assert_allclose(posterior.cov("pos[7]", "v[20]"), reference.compute_posterior([pos[7], v[20]])[1][0, 1], rtol=1e-6)


def test_quantiles_and_probabilities_match_the_reference(tracking_fit):
    posterior, reference, v, pos = tracking_fit
    mean, cov = reference.compute_posterior(v)
    distribution = stats.norm(mean, np.sqrt(np.diag(cov)))
    assert_allclose(posterior["v"].interval(), distribution.interval(0.95), rtol=1e-7)
    assert_allclose(posterior.prob("v < -1"), distribution.cdf(-1), rtol=1e-6)
    assert_allclose(posterior["exp(v)"].mean(), np.exp(mean + np.diag(cov) / 2), rtol=1e-8)
    difference_mean, difference_variance = reference.compute_posterior(v[2] - v[25])
    assert_allclose(
        posterior.prob("v[2] > v[25]"),
        stats.norm.cdf(difference_mean[0] / math.sqrt(difference_variance[0, 0])),
        rtol=1e-7,
    )


def test_draws_have_the_joint_distribution_of_the_path(tracking_fit):
    posterior, reference, v, pos = tracking_fit
    draws = posterior.sample(20_000)
    mean, cov = reference.compute_posterior(v)
    whitened = np.linalg.solve(np.linalg.cholesky(cov), (draws["v"] - mean).T)
    assert np.abs(np.cov(whitened) - np.eye(30)).max() < 6 * math.sqrt(2 / 20_000)
    assert_allclose(np.diff(draws["pos"]), draws["v"][:, 1:] * simulate_track(30)["dt"][1:], atol=1e-9)
    maximum = posterior["max(v)"]
    reference_maxima = np.random.default_rng(0).multivariate_normal(mean, cov, 200_000).max(1)
    assert abs(maximum.mean() - reference_maxima.mean()) < 2 * maximum.error * reference_maxima.std()


def test_forecast_continues_from_the_last_row():
    data, future_steps = simulate_track(12), [1.0, 3.0, 0.5]
    posterior = Model.parse(TRACKING_MODEL).posterior(data)
    reference, v, pos = build_tracking_reference(data, future_steps)
    reference.assert_matches(posterior.predict("pos", {"dt": future_steps}), pos[-3:])
    reference.assert_matches(posterior.predict("pos[2] - v[0]", {"dt": future_steps}), pos[-1] - v[-3])
    reference.assert_matches(posterior.predict("gps", {"dt": 1.0}), reference.add_normal(pos[-3], 5))
    with pytest.raises(PosterioriError, match="does not condition on observations"):
        posterior.predict("pos", {"dt": future_steps, "gps": [1, 2, 3]})


@pytest.mark.parametrize("new_data", [{"year": [1971, 1972]}, {"y": [None, None]}, {"row": [0, 1]}])
def test_any_column_sets_the_forecast_length(new_data):
    y = simulate_random_walk(6)
    reference, x = build_local_level_reference([*y, np.nan, np.nan], 1, 0.7)
    reference.assert_matches(
        Model.parse(LOCAL_LEVEL_MODEL).posterior({"y": y}, q=1, s=0.7).predict("x", new_data), x[-2:]
    )


def test_trend_with_a_shared_initial_value_a_regressor_and_group_effects_matches_the_reference():
    rng = np.random.default_rng(2)
    y = simulate_random_walk(20)
    u = rng.normal(size=20)
    day = np.arange(20) % 3
    posterior = Model.parse("""
        level[row] ~ Normal(prev(level, Normal(0, 5)) + prev(slope, Normal(0, 1)), 0.5)
        slope[row] ~ Normal(0.9 * prev(slope, Normal(0, 1)) - 0.1 * prev(level, Normal(0, 5)), 0.2)
        b ~ Normal(1, 2); a[day] ~ Normal(0, 1)
        y = level + b * u + a[day] + Normal(0, 0.7)
    """).posterior({"y": y, "u": u, "day": day})
    reference = DenseGaussianModel(70)
    level = [reference.add_normal(0, 5)]
    slope = reference.add_normal(0, 1)
    b = reference.add_normal(1, 2)
    a = np.array([reference.add_normal(0, 1) for _ in range(3)])
    for i in range(20):
        level.append(reference.add_normal(level[-1] + slope, 0.5))
        slope = reference.add_normal(0.9 * slope - 0.1 * level[-2], 0.2)
        reference.observe(level[-1] + b * u[i] + a[day[i]], 0.7, y[i])
    assert posterior.method == "exact"
    assert_allclose(posterior.log_evidence, reference.log_evidence, rtol=1e-10)
    reference.assert_matches(posterior["b"], b)
    reference.assert_matches(posterior["slope[-1]"], slope)
    reference.assert_matches(posterior["level + b * u + a[day]"], level[1:] + u[:, None] * b + a[day])


def test_vector_state_with_correlated_noise_matches_the_reference():
    y = simulate_random_walk(10)
    transition_matrix = np.array([[1, 1], [0, 0.8]])
    cov = np.array([[0.5, 0.2], [0.2, 0.3]])
    text = "x[row, 2] ~ MultivariateNormal(A @ prev(x, Normal(0, 4)), Q); y ~ Normal(x[0], 1)"
    posterior = Model.parse(f"A = {transition_matrix.tolist()}; Q = {cov.tolist()}; {text}").posterior({"y": y})
    reference = DenseGaussianModel(32)
    x = [np.array([reference.add_normal(0, 4), reference.add_normal(0, 4)])]
    for value in y:
        x.append(
            transition_matrix @ x[-1]
            + np.linalg.cholesky(cov) @ [reference.add_normal(0, 1), reference.add_normal(0, 1)]
        )
        reference.observe(x[-1][0], 1, value)
    reference.assert_matches(posterior["x"], np.concatenate(x[1:]))
    assert_allclose(posterior.log_evidence, reference.log_evidence, rtol=1e-10)


def test_flat_initial_state_and_drift_are_the_limit_of_wide_priors():
    text = "d ~ {0}; x[row] ~ Normal(prev(x, {0}) + d, 1); y ~ Normal(x, 1)"
    y = simulate_random_walk(15)
    flat, wide = (Model.parse(text.format(prior)).posterior({"y": y}) for prior in ("Flat()", "Normal(0, 1e7)"))
    assert_allclose(flat["x"].interval(), wide["x"].interval(), rtol=1e-8)
    with pytest.raises(PosterioriError, match="improper"):
        Model.parse("d ~ Flat(); x[row] ~ Normal(prev(x, Flat()), 1); y ~ Normal(x + d, 1)").posterior({"y": y})


def test_latent_process_noise_matches_scipy_integral():
    y = simulate_random_walk(12)
    posterior = Model.parse(f"q ~ Uniform(0.2, 4); {LOCAL_LEVEL_MODEL}").posterior({"y": y}, s=0.7)

    def integrand(q):
        reference, x = build_local_level_reference(y, q, 0.7)
        mean, cov = reference.compute_posterior(x)
        sd = np.sqrt(np.diag(cov))
        terms = [[1, q], mean, mean**2 + sd**2, stats.norm.cdf(1, mean, sd), [sd[-1] ** 2 + mean[-1] ** 2 + q * q]]
        return math.exp(reference.log_evidence) / 3.8 * np.concatenate(terms)

    integrals = integrate.quad_vec(integrand, 0.2, 4, epsrel=1e-9)[0]
    mean, second_moment, cdf_values = (integrals[2:-1] / integrals[0]).reshape(3, -1)
    assert_allclose(
        [posterior.log_evidence, posterior["q"].mean()],
        [math.log(integrals[0]), integrals[1] / integrals[0]],
        rtol=1e-6,
    )
    assert_allclose([posterior["x"].mean(), posterior["x"].var()], [mean, second_moment - mean**2], rtol=1e-5)
    assert_allclose(posterior["x"].cdf(1), cdf_values, rtol=1e-4)
    assert_allclose(posterior.predict("x", {}).var(), integrals[-1] / integrals[0] - mean[-1] ** 2, rtol=1e-5)


def test_maximum_likelihood_integrates_the_states_out():
    y = simulate_random_walk(25)
    fit = Model.parse(f"q ~ HalfFlat(); s ~ HalfFlat(); {LOCAL_LEVEL_MODEL}").mle({"y": y})
    q, s = fit["q"], fit["s"]
    assert_allclose(fit.log_likelihood, build_local_level_reference(y, q, s)[0].log_evidence, rtol=1e-9)
    for q_factor, s_factor in ((1.01, 1), (0.99, 1), (1, 1.01), (1, 0.99)):
        assert build_local_level_reference(y, q * q_factor, s * s_factor)[0].log_evidence < fit.log_likelihood


def test_long_series_matches_a_scalar_kalman_filter():
    y = simulate_random_walk(5000)
    y[1000:1400] = np.nan  # Information from the rows beyond such a gap underflows.
    posterior = Model.parse("x[row] ~ Normal(0.1 * prev(x, 0), 2); y ~ Normal(x, 1)").posterior({"y": y})
    mean = variance = log_evidence = 0.0
    for value in y:
        mean, variance = 0.1 * mean, 0.01 * variance + 4
        if not np.isnan(value):
            log_evidence -= 0.5 * (math.log(2 * math.pi * (variance + 1)) + (value - mean) ** 2 / (variance + 1))
            mean = mean + variance / (variance + 1) * (value - mean)
            variance = variance / (variance + 1)
    actual = posterior.log_evidence, posterior["x"].mean()[-1], posterior["x"].var()[-1]
    assert_allclose(actual, [log_evidence, mean, variance], rtol=1e-11)


def test_large_offset_and_unequal_noise_scales_keep_precision():
    y = simulate_random_walk(10).round(3)
    text = "x[row] ~ Normal(prev(x, Flat()), 1e-4); y ~ Normal(x, 1e3)"
    unshifted, shifted = (Model.parse(text).posterior({"y": y + offset})["x"] for offset in (0, 1e9))
    assert_allclose(unshifted.std(), 1e3 / math.sqrt(10), rtol=1e-9)
    assert_allclose([unshifted.mean(), shifted.mean() - 1e9], y.mean(), atol=1e-5)


def test_unstable_dynamics_are_filtered_without_loss_of_precision():
    text = "x = 1.5 * prev(x, Normal(0, 1)) + Normal(0, 1); y ~ Normal(x, 1)"
    y = np.random.default_rng(3).normal(size=300)
    full_series, last_rows = (Model.parse(text).posterior({"y": y[start:]})["x"] for start in (0, 200))
    assert_allclose(
        [full_series.mean()[-9:], full_series.std()[-9:]], [last_rows.mean()[-9:], last_rows.std()[-9:]], rtol=1e-9
    )


def test_each_group_is_a_separate_series():
    y = simulate_random_walk(11)
    group = np.array([1, 2, 1, 1, 2, 3, 2, 1, 3, 2, 1])
    groups = Model.parse(LOCAL_LEVEL_MODEL).posterior({"y": y, "g": group}, by="g", q=1, s=0.7)
    references = [build_local_level_reference(y[group == label], 1, 0.7) for label in (1, 2, 3)]
    assert_allclose(
        groups["x[-1]"].mean(), [reference.compute_posterior(x[-1])[0][0] for reference, x in references], rtol=1e-9
    )
    assert_allclose(groups.log_evidence, [reference.log_evidence for reference, _ in references], rtol=1e-10)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("x[row] ~ Normal(prev(x), 1); y ~ Normal(x, 1)", {}, "its value before the first row"),
        ("x ~ Normal(prev(x, 0), 1); y ~ Normal(x, 1)", {}, r"write x\[row\]"),
        ("x[row] ~ Normal(prev(x - mean(x), 0), 1); y ~ Normal(x, 1)", {}, "its own later rows"),
        ("m ~ Normal(0, 1); x = m + sum(prev(x, 0)); y ~ Normal(x, 1)", {}, "its own later rows"),
        ("x[row] ~ Normal(prev(x, x), 1); y ~ Normal(x, 1)", {}, "circular"),
        ("x[n] ~ Normal(prev(x, 0), 1); y ~ Normal(x[n], 1)", {}, "needs one value per row"),
        ("x[row] ~ Normal(prev(x, 0), 1); y ~ Normal(x, 1)", {"counts": "n"}, "rows are counted"),
        ("x[row] ~ Normal(0, prev(x, 1)); y ~ Normal(x, 1)", {}, "must be positive"),
        ("a ~ Normal(0, 1); gap ~ Normal(a * prev(gap, 0), 1)", {}, "gap is blank in row 2"),
    ],
)
def test_invalid_recurrence_raises_an_error_that_names_the_cause(text, options, cause):
    with pytest.raises(PosterioriError, match=cause):
        Model.parse(text).posterior({"y": [1.0, 2.0, 3.0], "n": [1, 2, 2], "gap": [1, None, 2]}, **options)
