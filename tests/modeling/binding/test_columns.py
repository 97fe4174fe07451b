"""Unused, empty and specially named columns give the posterior, or an error that names the cause."""

import pytest

from posteriori import DataError, Model, ModelError

REGRESSION = "b ~ Normal(0, 1); y ~ Normal(b * {}, 1)"


def test_unused_column_that_resembles_a_variable_does_not_block_the_fit():
    model = Model.parse("m ~ Normal(0, 1); height_2 ~ Normal(m, 1); y ~ Normal(m, 1)")
    assert model.posterior({"y": [3], "height": [1]})["m"].mean() == pytest.approx(1.5)
    with pytest.raises(DataError, match="which the model does not use"):
        model.posterior({"height": [1]})


@pytest.mark.parametrize("name", ["by", "counts", "seed", "method", "tolerance", "time_limit", "progress"])
def test_keyword_that_the_model_uses_is_data(name):
    model = Model.parse(REGRESSION.format(name))
    assert model.posterior(y=[2, 5], **{name: [1, 2]})["b"].mean() == pytest.approx(2)
    assert model.mle(y=[2, 5], **{name: [1, 2]})["b"] == pytest.approx(2.4)


def test_keyword_is_an_option_if_the_data_hold_its_name():
    posterior = Model.parse(REGRESSION.format("seed")).posterior({"y": [2, 5], "seed": [1, 2]}, seed=7)
    assert posterior["b"].mean() == pytest.approx(2)


def test_query_of_an_unused_column_names_the_cause():
    posterior = Model.parse(REGRESSION.format("x")).posterior({"y": [2, 5], "x": [1, 2], "n": [3, 4]})
    with pytest.raises(DataError, match="n is in the data, but the fit did not keep it"):
        posterior["b * n"]
    assert posterior.predict("b * n", {"n": [3, 4]}).mean() == pytest.approx([6, 8])


@pytest.mark.parametrize(
    "statements",
    [
        "a[g] ~ Normal(0, 3); y ~ Normal(a[g] + b * x, 2)",
        "p[g] ~ Beta(2, exp(b)); y ~ Binomial(x, p[g])",
        "n[g] ~ Poisson(exp(b)); y ~ Binomial(n[g], logistic(x))",
    ],
)
def test_empty_columns_give_the_prior(statements):
    model = Model.parse(f"b ~ Normal(1, 0.5); {statements}")
    assert model.posterior(g=[], x=[], y=[])["b"].std() == pytest.approx(0.5)
    with pytest.raises(DataError, match="no rows"):
        model.mle(g=[], x=[], y=[])


@pytest.mark.parametrize(("name", "message"), [("Erlang", "Write it as Gamma"), ("Zeta", "Beta"), ("Sqrt", "sqrt\\?")])
def test_unknown_distribution_gets_a_relevant_suggestion(name, message):
    with pytest.raises(ModelError, match=message):
        Model.parse(f"t ~ {name}(2, 1)")
