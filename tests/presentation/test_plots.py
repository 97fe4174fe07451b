"""The data of each plot, read back from its axes, match closed forms. All data are simulated."""

from datetime import date, timedelta

import matplotlib
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from posteriori import InferenceError, Model, PosterioriError, benford, compare

matplotlib.use("agg")
from matplotlib import pyplot  # noqa: E402

BETA_BINOMIAL = "p ~ Beta(2, 2); k ~ Binomial(10, p)"  # The posterior is Beta(2 + k, 12 - k).
REGRESSION = "a ~ Flat(); b ~ Flat(); mu = a + b * x; y ~ Normal(mu, 0.5)"
PER_ROW_NORMAL = "z[row] ~ Normal(0, 1); y ~ Normal(z, 1)"  # The posterior mean of z is y / 2.
X = np.linspace(0.5, 6, 12)
Y = 1 + 2 * X + np.random.default_rng(0).normal(0, 0.5, len(X))


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def fit_model(model_text, data=None, **options):
    return Model.parse(model_text).posterior(data, **options)


def get_legend_labels(ax):
    return ax.get_legend_handles_labels()[1]


def find_artist(ax, label_prefix):
    """Return the first artist whose legend label starts with `label_prefix`."""
    artists, labels = ax.get_legend_handles_labels()
    return next(artist for artist, label in zip(artists, labels) if label.strip().startswith(label_prefix))


def get_line_data(ax, label_prefix):
    """Return the x and y coordinates of a line, with shape (2, point count)."""
    return find_artist(ax, label_prefix).get_xydata().T


def get_band_limits(ax, label_prefix, x):
    """Return the lower and upper limits of a filled band at the abscissa `x`."""
    vertices = find_artist(ax, label_prefix).get_paths()[0].vertices
    y = vertices[vertices[:, 0] == x, 1]
    return y.min(), y.max()


def get_y_tick_labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def test_density_plot_shows_the_prior_interval_mean_and_mode():
    ax = fit_model(BETA_BINOMIAL, {"k": 7})["p"].plot()
    reference_posterior = stats.beta(9, 5)
    for label, reference in (("posterior", reference_posterior), ("prior", stats.beta(2, 2))):
        x, y = get_line_data(ax, label)
        assert_allclose(y, reference.pdf(x), atol=1e-9)
    interval_x = find_artist(ax, "95%").get_paths()[0].vertices[:, 0]
    assert_allclose([interval_x.min(), interval_x.max()], reference_posterior.interval(0.95))
    assert_allclose([get_line_data(ax, "mean")[0, 0], get_line_data(ax, "MAP")[0, 0]], [9 / 14, 8 / 12], rtol=1e-6)


def test_flat_prior_is_omitted_while_proper_priors_are_drawn():
    posterior = fit_model("m ~ Flat(); s ~ Gamma(3, 2); y ~ Normal(m, s)", {"y": Y})
    assert "prior" not in get_legend_labels(posterior.plot("m"))
    x, y = get_line_data(posterior.plot("s"), "prior")
    assert_allclose(y, stats.gamma(3, scale=0.5).pdf(x), atol=1e-9)


def test_plotted_prior_is_truncated_by_require():
    ax = fit_model("m ~ Normal(0, 1); y ~ Normal(m, 1); require m > 0", {"y": 0.3}).plot("m")
    x, y = get_line_data(ax, "prior")
    assert_allclose(y, stats.halfnorm.pdf(x), atol=1e-4)


def test_sampled_density_stays_within_its_support():
    ax = fit_model("s ~ HalfNormal(1); y ~ Normal(s, 1)", {"y": 0.0}, method="importance").plot("s")
    x, y = get_line_data(ax, "posterior")
    assert_allclose(y, stats.halfnorm(scale=0.5**0.5).pdf(x), atol=0.1)


def test_density_over_many_orders_of_magnitude_uses_a_log_axis():
    ax = fit_model("r ~ LogNormal(0, 5)").plot()
    x, y = get_line_data(ax, "prior")
    assert ax.get_xscale() == "log"
    assert_allclose(y, stats.norm(0, 5 / np.log(10)).pdf(np.log10(x)), atol=1e-9)  # the density of log10(r)


def test_density_around_zero_uses_a_linear_axis():
    assert fit_model("m ~ Normal(1e-3, 1)").plot().get_xscale() == "linear"


def test_uniform_density_has_no_mode_marker():
    assert not any("MAP" in label for label in get_legend_labels(fit_model("m ~ Uniform(2, 3)").plot()))


def test_bars_of_a_count_match_its_probability_mass_function():
    bars = fit_model("n ~ Poisson(20); y ~ Binomial(n, 0.5)", {"y": 13}).plot().patches
    counts = [round(bar.get_center()[0]) for bar in bars]
    # By Poisson thinning, n - y is Poisson(10).
    assert_allclose([bar.get_height() for bar in bars], stats.poisson(10, loc=13).pmf(counts), rtol=1e-8)


def test_bars_of_named_outcomes_show_the_prior_and_the_posterior():
    ax = fit_model('c ~ Categorical({"u": 0.9, "v": 0.1}); h ~ Bernoulli({"u": 0.1, "v": 0.9}[c])', {"h": 1}).plot()
    assert get_y_tick_labels(ax) == ["u", "v"]
    assert_allclose([bar.get_width() for bar in ax.patches], [0.9, 0.1, 0.5, 0.5])


def test_point_mass_is_labeled_with_its_probability():
    assert find_artist(fit_model("m ~ Mixture([0.25, 0.75], [0, Normal(0, 1)])").plot(), "P(0) = 0.25")


def test_plot_draws_on_the_given_axes_and_returns_them():
    posterior = fit_model(REGRESSION, {"x": X, "y": Y})
    _, axes = pyplot.subplots(1, 2)
    assert posterior.plot("a", ax=axes[0]) is axes[0]
    assert axes[0].get_xlabel() == "a"
    assert list(posterior.plot(ax=axes)) == list(axes)
    assert len(pyplot.get_fignums()) == 1
    axis_labels = [(ax.get_xlabel(), ax.get_ylabel()) for ax in posterior.plot()]
    assert axis_labels == [("x", "y"), ("a", "density"), ("b", "density"), ("a", "b")]


def test_joint_contours_enclose_the_stated_probability():
    ax = fit_model("a ~ Normal(0, 1); b ~ Normal(3 * a, 0.01)").plot("a", "b")
    for contour, probability in zip(ax.collections[1:], (0.5, 0.95), strict=True):
        a, b = contour.get_paths()[0].vertices.T
        squared_mahalanobis_distance = np.median(a**2 + ((b - 3 * a) / 0.01) ** 2)
        assert stats.chi2(2).cdf(squared_mahalanobis_distance) == pytest.approx(probability, abs=0.02)


def test_regression_bands_match_least_squares():
    ax = fit_model(REGRESSION, {"x": X, "y": Y}).plot("y")
    design = np.column_stack([X**0, X])
    fitted_value = np.polyval(np.polyfit(X, Y, 1), X[0])
    leverage = (design @ np.linalg.pinv(design))[0, 0]
    assert_allclose(find_artist(ax, "data").get_offsets(), np.column_stack([X, Y]))
    for label, variance_ratio in (("95% for the mean", leverage), ("95% for a new row", 1 + leverage)):
        sd = 0.5 * np.sqrt(variance_ratio)
        assert_allclose(get_band_limits(ax, label, X[0]), stats.norm(fitted_value, sd).interval(0.95), atol=0.1 * sd)


def test_multiple_regression_plots_observed_against_fitted_values():
    z = np.cos(X)
    ax = fit_model("b[2] ~ Flat(); y ~ Normal(b[0] * x + b[1] * z, 0.1)", {"x": X, "z": z, "y": Y}).plot("y")
    design = np.column_stack([X, z])
    assert_allclose(find_artist(ax, "data").get_offsets().T, [design @ np.linalg.pinv(design) @ Y, Y], atol=0.01)


def test_per_row_latent_is_plotted_with_its_data_against_dates():
    days = [date(2024, 1, 1) + timedelta(offset) for offset in range(12)]
    ax = fit_model(PER_ROW_NORMAL, {"y": Y}).plot("z", against=days)
    assert_allclose(get_line_data(ax, "median")[1], Y / 2, atol=0.06)  # four standard errors of a median of 4,000 draws
    assert list(find_artist(ax, "median").get_xdata()) == days
    assert_allclose(find_artist(ax, "data").get_offsets()[:, 1], Y)


@pytest.mark.parametrize("convert_date", [str, np.datetime64, lambda day: day])
def test_date_predictor_gets_a_date_axis_that_includes_the_predictions(convert_date):
    days = [convert_date(date(2024, 1, 1) + timedelta(7 * week)) for week in range(len(Y))]
    # 2024-01-01 is day 19723 of the Unix epoch, and 2024-04-01 is 91 days later.
    posterior = fit_model("a ~ Flat(); b ~ Flat(); y ~ Normal(a + b * (day - 19723), 0.5)", {"day": days, "y": Y})
    ax = posterior.plot("y", new={"day": ["2024-04-01"]})
    assert find_artist(ax, "mean").get_xdata()[[0, -1]].astype("M8[D]").tolist() == [date(2024, 1, 1), date(2024, 4, 1)]
    expected = np.polyval(np.polyfit(7 * np.arange(len(Y)), Y, 1), 91)
    assert_allclose(find_artist(ax, "predicted").get_ydata(), [expected], atol=0.05)


def test_vector_with_one_element_per_row_is_plotted_along_the_rows():
    fitted_ax, _ = fit_model("z[12] ~ Normal(0, 1); y ~ Normal(z, x)", {"x": X, "y": Y}).plot()
    assert_allclose(get_line_data(fitted_ax, "mean")[1], Y / (1 + X**2), atol=0.08)


def test_long_series_is_subsampled():
    y = np.random.default_rng(2).normal(size=12_000)
    ax = fit_model(PER_ROW_NORMAL, {"y": y}).plot("z")
    row_numbers, means = get_line_data(ax, "mean")
    assert len(row_numbers) < 5000
    assert "5,000 of 12,000" in get_legend_labels(ax)[0]
    assert_allclose(means, y[row_numbers.astype(int) - 1] / 2, atol=1e-9)


def test_autoregression_plots_one_step_ahead_means():
    ax = fit_model("phi ~ Flat(); y ~ Normal(phi * prev(y, 0), 0.1)", {"y": Y}).plot("y")
    least_squares_slope = Y[1:] @ Y[:-1] / (Y[:-1] @ Y[:-1])
    assert_allclose(get_line_data(ax, "mean")[1], least_squares_slope * np.r_[0, Y[:-1]], atol=0.01)


def test_forest_plot_labels_groups_and_marks_failures():
    ax = fit_model(BETA_BINOMIAL, {"k": [2, 11, 9], "shop": ["a", "b", "c"]}, by="shop").plot()
    assert get_y_tick_labels(ax) == ["a", "b (failed)", "c"]
    assert_allclose(get_line_data(ax, "median")[0], [stats.beta(4, 10).median(), np.nan, stats.beta(11, 3).median()])


def test_plot_of_many_groups_is_subsampled_and_sorted():
    ax = fit_model(BETA_BINOMIAL, {"k": np.arange(1000) % 11, "shop": np.arange(1000)}, by="shop")["p"].plot()
    assert "500 of 1,000" in ax.get_xlabel()
    assert (np.diff(get_line_data(ax, "median")[1]) >= 0).all()


def test_labels_are_escaped_for_matplotlib():
    labels = ["$5 and $6", r"$\frac{$", "_hidden", "\x1b[2J"]
    posterior = fit_model("a[g] ~ Normal(0, 5); y ~ Normal(a[g] + x, 1)", {"g": labels * 3, "x": X, "y": Y})
    curve_ax, forest_ax = posterior.plot()
    forest_ax.figure.canvas.draw()  # Invalid mathtext would raise here.
    assert get_y_tick_labels(forest_ax) == [r"\$5 and \$6", r"\$\frac{\$", "_hidden", r"\x1b[2J"]
    assert len(curve_ax.get_legend().get_texts()) == len(labels)


def test_estimates_and_conditional_errors_match_the_closed_forms():
    # Given x, theta has a density proportional to 1 / theta on [x, 1].
    model = Model.parse("theta ~ Uniform(0, 1); x ~ Uniform(0, theta)")
    estimate_ax, error_ax = model.estimator("theta", "x", ["lms", "map"]).plot()
    x, y = get_line_data(estimate_ax, "LMS")
    assert_allclose(y, (x - 1) / np.log(x), rtol=1e-5)
    x, y = get_line_data(error_ax, "MAP")
    assert_allclose(y, x**2 + (3 * x**2 - 4 * x + 1) / (2 * np.abs(np.log(x))), atol=1e-6)


def test_mse_is_plotted_against_the_sample_size():
    ax = Model.parse("m ~ Normal(0, 1); y ~ Normal(m, 1)").estimator("m", "y", rows=4).plot("rows", rows=[1, 9])
    assert_allclose(get_line_data(ax, "LMS"), [[1, 9], [0.5, 0.1]], rtol=1e-6)  # 1 / (1 + n)


def test_sampling_distribution_is_plotted_under_an_improper_prior():
    ax = Model.parse("m ~ Flat(); y ~ Normal(m, 1)").estimator("m", "y", "mle", rows=4).plot("spread", at=3)
    errors, counts = find_artist(ax, "MLE").get_xy().T
    assert np.sqrt(np.average(errors**2, weights=counts)) == pytest.approx(0.5, rel=0.1)  # 1 / sqrt(n)


def test_decision_regions_and_roc_curve_match_the_closed_forms():
    regions_ax, roc_ax = Model.parse("b ~ Bernoulli(0.3); x ~ Normal(b, 0.5)").test("b", "x").plot()
    x, y = get_line_data(regions_ax, "b = 1")
    assert_allclose(y, 0.3 * stats.norm(1, 0.5).pdf(x), atol=1e-9)
    threshold = 0.5 + 0.25 * np.log(7 / 3)
    assert regions_ax.patches[1].get_x() == pytest.approx(threshold)
    assert_allclose(get_line_data(roc_ax, "this test").ravel(), stats.norm([0, 1], 0.5).sf(threshold), atol=1e-6)
    false_alarm_rates, detection_rates = get_line_data(roc_ax, "likelihood")
    assert_allclose(detection_rates, stats.norm.sf(stats.norm.isf(false_alarm_rates.clip(0, 1)) - 2), atol=0.01)


def test_digit_plot_shows_benford_probabilities_and_highlights_an_excess():
    screening = benford(np.r_[np.exp(np.random.default_rng(1).normal(5, 3, 2000)), [4900.0] * 400])
    ax = screening.plot("digits")
    assert_allclose(get_line_data(ax, "Benford")[1], np.log10(1 + 1 / np.arange(1, 10)))
    [bar] = find_artist(ax, "credibly in excess")
    assert (round(bar.get_center()[0]), bar.get_height()) == (4, screening.counts[3] / 2400)


def test_maximum_likelihood_plot_marks_the_estimate():
    ax = Model.parse("m ~ Flat(); y ~ Normal(m, 1)").mle({"y": Y}).plot()
    assert get_line_data(ax, "estimate")[0] == pytest.approx(Y.mean())


def test_comparison_plot_shows_the_model_probabilities():
    models = {name: Model.parse(f"k ~ Bernoulli({p})") for name, p in (("low", 0.2), ("high", 0.6))}
    assert_allclose([bar.get_width() for bar in compare(models, {"k": 1}).plot().patches], [0.25, 0.75])


def test_predictive_check_plot_shows_the_empirical_cdf():
    ax = fit_model(REGRESSION, {"x": X, "y": Y}).check("y").plot()
    assert_allclose(get_line_data(ax, "observed")[0, 1:], np.sort(Y))


def test_plot_of_an_unreliable_fit_is_marked():
    with pytest.raises(InferenceError) as excinfo:
        fit_model("m ~ Normal(0, 1); y ~ StudentT(3, m, 1)", {"y": [0.3, 1]}, method="importance", tolerance=1e-9)
    assert "UNRELIABLE" in [text.get_text() for text in excinfo.value.attempt.plot("m").texts]


@pytest.mark.parametrize(
    ("names", "options", "pattern"),
    [
        (["c"], {}, "c is not defined"),
        (["y"], {"against": "time"}, "Name one of row, x, y"),
        (["mu"], {"against": [1, 2]}, "each of the 12 rows"),
        (["a"], {"against": "x"}, "cannot be plotted as a curve"),
        ([], {"colour": "red"}, "colour is not an option"),
        ([], {"ax": "left"}, "must be Matplotlib axes"),
        ([3], {}, "must be a string"),
    ],
)
def test_invalid_arguments_raise_with_the_cause(names, options, pattern):
    with pytest.raises(PosterioriError, match=pattern):
        fit_model(REGRESSION, {"x": X, "y": Y}).plot(*names, **options)
