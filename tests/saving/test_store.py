"""A loaded posterior gives the same answers as the one that was saved, before and after further updates."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from posteriori import DataError, Model, PosterioriError, load, update_saved
from posteriori.inference.updating import update
from tests.support.saved_files import parse_saved_file
from tests.support.warm_start import record_start_points

BETA_BINOMIAL = "p ~ Beta(2, 3); k ~ Binomial(n, p)"
REGRESSION = "a ~ Normal(0, 10); b ~ Normal(0, 10); s ~ HalfNormal(2); y ~ Normal(a + b * (x - mean(x)), s)"
CAUCHY_LOCATION = "m ~ Normal(0, 30); y ~ Cauchy(m, 0.2)"  # This model has no sufficient statistics.
GROUP_MEANS = "a[g] ~ Normal(0, 1); y ~ Normal(a[g], 1)"

# (model text, latent variable, expected kind of file, arguments of the fit, rows of the update or None to repeat them)
ROUND_TRIP_CASES = [
    (BETA_BINOMIAL, "p", "statistics", {"k": [1, None, 3], "n": 5}, {"k": 2, "n": 9}),
    (
        BETA_BINOMIAL,
        "p",
        "statistics",
        {"k": [1, 3], "n": [4, 5], "w": [2, 7], "counts": "w"},
        {"k": [1], "n": [2], "w": [3]},
    ),
    (BETA_BINOMIAL, "p", "rows", {}, {"k": 2, "n": 9}),
    (REGRESSION, "b", "statistics", {"x": [1, 2, 4, 5], "y": [1, 2.5, 3, 6]}, {"x": [9], "y": [8]}),
    ("t ~ Pareto(2, 0.1); x ~ Uniform(0, t)", "t", "statistics", {"x": [1, 2.5]}, {"x": 2}),
    ("p ~ Dirichlet(a); c ~ Multinomial(n, p)", "p", "statistics", {"a": [1, 2], "c": [1, 1], "n": 2}, {"c": [0, 2]}),
    ('p ~ Beta(1, 1); c ~ Categorical({"H": p, "T": 1 - p})', "p", "statistics", {"c": ["H", "T", "H"]}, {"c": "T"}),
    ("m ~ Normal(0, 1); u ~ Normal(m, 1); v ~ Normal(m, s)", "m", "statistics", {"u": [1, 2]}, {"v": 4, "s": 0.5}),
    ("b[2] ~ Normal(0, 1); y ~ Normal(X @ b, 1)", "b", "statistics", {"X": np.eye(3)[:, :2], "y": [1, 2, 3]}, None),
    (CAUCHY_LOCATION, "m", "rows", {"y": [9.0, None, 8.6, 9.4]}, {"y": 9.1}),
    (
        CAUCHY_LOCATION,
        "m",
        "rows",
        {"y": [9.0, 8.6, 9.4], "method": "importance", "seed": 3, "tolerance": 0.04},
        {"y": 9.1},
    ),
    (GROUP_MEANS, "a", "rows", {"g": ["007", "7", "é\n\ud800"], "y": [1, 2, 3]}, {"g": ["7", "x"], "y": [5, 6]}),
    ("z[row] ~ Normal(prev(z, Normal(0, 5)), 1); y ~ Normal(z, 2)", "z", "rows", {"y": [1, None, 3]}, {"y": [4, 6]}),
    (GROUP_MEANS, "a", "rows", {"g": [2**60 + 1, 2**60], "y": [1, 2]}, {"g": [2**60 + 1], "y": [5]}),
]


def assert_posteriors_match(actual, expected, latent_name):
    assert actual.method == expected.method
    assert actual.observed == expected.observed
    assert actual[latent_name].labels == expected[latent_name].labels
    tolerance = 1e-6 if actual.method == "quadrature" else 1e-11
    assert_allclose(actual[latent_name].mean(), expected[latent_name].mean(), rtol=tolerance)
    assert_allclose(actual[latent_name].std(), expected[latent_name].std(), rtol=tolerance)
    assert actual.log_evidence == pytest.approx(expected.log_evidence, abs=tolerance)


@pytest.mark.parametrize("rows", [None, True])
@pytest.mark.parametrize(("model_text", "latent_name", "expected_kind", "fit_arguments", "new_rows"), ROUND_TRIP_CASES)
def test_loaded_posterior_matches_the_original_before_and_after_updates(
    path, rows, model_text, latent_name, expected_kind, fit_arguments, new_rows
):
    posterior = Model.parse(model_text).posterior(**fit_arguments)
    new_rows = new_rows or fit_arguments
    for _ in range(2):
        posterior.save(path, rows=rows)
        header, _ = parse_saved_file(path.read_bytes())
        loaded = load(path)
        if posterior.observed:
            assert header["kind"] == ("rows" if rows else expected_kind)
        assert header["keeps_rows"] == loaded.keeps_rows == (header["kind"] == "rows")
        assert_posteriors_match(loaded, posterior, latent_name)
        posterior = posterior.update(new_rows)
        assert_posteriors_match(loaded.update(new_rows), posterior, latent_name)
        if not fit_arguments:  # A prior has sufficient statistics only after its first update.
            expected_kind = "statistics"


def test_conditions_and_the_data_report_are_saved(path):
    table = {"k": [1, 2, 3], "n": [5, None, 5], "other": [0, 0, 0]}
    Model.parse(BETA_BINOMIAL).posterior(table, drop_blank_rows=True).given("p > 0.5").save(path)
    posterior = load(path)
    assert (posterior.data_report.unused_names, posterior.data_report.dropped_row_count) == (("other",), 1)
    posterior = posterior.update(k=[1, 1], n=[None, 2])
    assert posterior.data_report.dropped_row_count == 2
    # The complete rows hold 5 successes and 7 failures.
    assert posterior["p"].mean() == pytest.approx(stats.beta(7, 10).expect(lb=0.5, conditional=True), rel=1e-6)


def test_buffered_rows_are_saved(path):
    posterior = Model.parse(BETA_BINOMIAL).posterior(k=1, n=5)
    for k in range(5):
        posterior = posterior.update(k=k)
    assert isinstance(posterior._core, update.BufferedPosterior)
    posterior.save(path)
    assert load(path).update(k=5)["p"].mean() == pytest.approx(18 / 40)  # the mean of Beta(18, 22)


def test_saved_statistics_have_constant_size_and_contain_no_observation(path):
    model = Model.parse("m ~ Flat(); v ~ InverseGamma(2, 1); x ~ Normal(m, var=v)")
    block_sizes = []
    for row_count in (10, 100_000):
        x = 1e12 + np.random.default_rng(0).normal(size=row_count)
        model.posterior(x=x).save(path, rows=False)
        _, blocks = parse_saved_file(path.read_bytes())
        block_sizes.append(len(blocks))
        assert not np.isin(np.abs(np.frombuffer(blocks)), x[:10]).any()
        # The marginal of v is InverseGamma(2 + (n - 1) / 2, 1 + sum_of_squares / 2).
        sum_of_squares = np.var(x - 1e12) * row_count
        assert load(path)["v"].mean() == pytest.approx((1 + sum_of_squares / 2) / (1 + (row_count - 1) / 2), rel=1e-6)
    assert block_sizes[0] == block_sizes[1]


def test_file_saved_with_rows_keeps_them_after_an_update(path, monkeypatch):
    monkeypatch.setattr(update, "MAX_RETAINED_ELEMENTS", 0)
    Model.parse(BETA_BINOMIAL).posterior(k=[1, 2], n=[3, 4]).save(path, rows=True)
    update_saved(path, k=[3], n=[5])
    assert_allclose(load(path)["n * p"].mean(), np.array([3, 4, 5]) * 8 / 17)  # p is Beta(8, 9)


def test_rows_option_raises_when_it_cannot_be_satisfied(path):
    with pytest.raises(PosterioriError, match="no sufficient statistics"):
        Model.parse(CAUCHY_LOCATION).posterior(y=[1, 2]).save(path, rows=False)
    Model.parse(BETA_BINOMIAL).posterior(k=1, n=2).save(path)
    with pytest.raises(PosterioriError, match="not kept"):
        load(path).save(path, rows=True)


def test_saving_a_model_with_python_functions_raises(path):
    model = Model.parse("m ~ Normal(0, 1); x ~ Normal(twice(m), 1)", functions={"twice": lambda m: 2 * m})
    with pytest.raises(PosterioriError, match="contains no code"):
        model.posterior(x=1).save(path)


def test_refit_after_loading_starts_at_the_saved_mode(path, monkeypatch):
    Model.parse(CAUCHY_LOCATION).posterior(y=[9.0, 8.6, 9.4]).save(path)
    start_points = record_start_points(monkeypatch)
    load(path).update(y=9.1)
    assert any(start.size == 1 and abs(start.item() - 9) < 0.1 for start in start_points)


def test_groups_are_saved_with_their_failures_and_can_be_updated(path):
    table = {"shop": ["007", "7", "007", "bad"], "k": [1, 2, 3, 9], "n": [5, 5, 5, 5]}
    Model.parse(BETA_BINOMIAL).posterior(table, by="shop").save(path)
    assert list(load(path).failures) == ["bad"]
    update_saved(path, {"shop": ["new", "7"], "k": [0, 1], "n": [5, 10]})
    update_saved(path, shop="007", k=0, n=5)
    groups = load(path)
    assert list(groups.groups) == ["007", "7", "bad", "new"]
    assert_allclose(groups["p"].mean(), [6 / 20, 5 / 20, np.nan, 2 / 10])  # (2 + sum(k)) / (5 + sum(n))
    with pytest.raises(DataError, match="shop, which is not in the data"):
        groups.update(k=1, n=2)
    with pytest.raises(DataError, match="differ in length"):
        groups.update(k=[1, 2], n=5, shop=["a", "b", "c"])
    centered_model = Model.parse("b ~ Normal(0, 1); y ~ Normal(b * (x - mean(x)), 1)")
    with pytest.raises(DataError, match=r"mean\(x\) cannot be fixed"):
        centered_model.posterior(x=[1, 2], y=[1, 2], g=[0, 0], by="g").update(x=3, y=3, g=0)


def test_changed_scalar_is_inherited_by_other_groups_after_loading(path):
    groups = Model.parse("r ~ Gamma(2, 1); k ~ Poisson(r * h)").posterior(g=["a", "b"], k=[3, 4], h=1, by="g")
    updated = groups.update(g="a", k=5, h=2)
    updated.save(path)
    for result in (updated, load(path)):
        assert_allclose(result.update(g="b", k=6)["r"].mean(), [10 / 4, 12 / 4])  # (2 + sum(k)) / (1 + sum(h))


def test_data_aggregate_in_a_condition_stays_frozen_after_loading(path):
    model = Model.parse("r ~ Gamma(2, 1); k ~ Poisson(r)")
    original = model.posterior(k=[3, 4]).given("r > max(k)")
    original.save(path)
    assert_allclose(load(path)["r"].mean(), model.posterior(k=[3, 4]).given("r > 4")["r"].mean())
    for posterior in (original, load(path)):
        assert_allclose(posterior.update(k=9)["r"].mean(), model.posterior(k=[3, 4, 9]).given("r > 4")["r"].mean())


@pytest.mark.parametrize("convert", [np.asarray, list, np.ndarray.tolist])
def test_date_labels_survive_a_round_trip(path, convert):
    table = {"g": convert(np.array(["2024-01-03", "2024-01-01"], "M8[D]")), "y": [3, 6]}
    Model.parse(GROUP_MEANS).posterior(table).save(path)
    marginal = load(path).update(table)["a"]
    Model.parse("a ~ Normal(0, 1); y ~ Normal(a, 1)").posterior(table, by="g").save(path)
    groups = load(path).update(table)
    assert list(marginal.labels) == list(groups.groups) == ["2024-01-03", "2024-01-01"]
    assert_allclose([marginal.mean(), groups["a"].mean()], [[2, 4], [2, 4]])  # 2 y / 3 after two equal observations


def test_update_with_impossible_rows_leaves_the_file_unchanged(path):
    Model.parse("t ~ Uniform(0, 1); x ~ Uniform(0, t)").posterior(x=0.5).save(path)
    with pytest.raises(PosterioriError):
        update_saved(path, x=2)
    assert load(path).observed == {"x": (1, 0)}
