"""Updates of models with one latent variable per row, such as state-space models, match a batch fit."""

import pytest
from numpy.testing import assert_allclose

from posteriori import Model, load


@pytest.mark.parametrize("z_statement", ["z[row] ~ Normal(prev(z, 0), 1)", "z ~ Normal(0, 1)"])
@pytest.mark.parametrize("initial_data", [{"b": [3, 4]}, {}])
def test_variable_omitted_from_an_update_is_missing_in_that_row(z_statement, initial_data):
    model = Model.parse(f"x[row] ~ Normal(prev(x, 0), 1); {z_statement}; a ~ Normal(x, 1); b ~ Normal(z, 1)")
    posterior = model.posterior(a=[1, 2], **initial_data).update(a=7).update(a=8).update(b=9)
    batch = model.posterior(a=[1, 2, 7, 8, None], b=[*initial_data.get("b", [None] * 2), None, None, 9])
    for query in ("x[-1]", "x", "z"):
        assert_allclose([posterior[query].mean(), posterior[query].std()], [batch[query].mean(), batch[query].std()])


def test_time_step_may_alternate_between_a_scalar_and_a_column(tmp_path):
    model = Model.parse("x[row] ~ Normal(prev(x, 0), sqrt(dt)); y ~ Normal(x, 1)")
    batch = model.posterior(dt=[1, 2, 1, 1, 2], y=[1, 2, 3, 3, 4])
    for posterior in (model.posterior(dt=[1, 2], y=[1, 2]), model.posterior(dt=1, y=1).update(dt=2, y=2)):
        posterior.update(dt=1, y=3).update(dt=[1, 2], y=[3, 4]).save(tmp_path / "walk")
        assert_allclose(load(tmp_path / "walk")["x"].mean(), batch["x"].mean())


@pytest.mark.parametrize("prior", ["Normal(prev(z, 0) + prev(u, 0), 1)", "Normal(u, 2)"])
def test_input_of_a_per_row_prior_may_change_after_a_scalar_first_row(prior):
    model = Model.parse(f"z[row] ~ {prior}; y ~ Normal(z, 1)")
    posterior = model.posterior(u=1, y=1).update(u=2, y=3).update(u=5, y=4)
    assert_allclose(posterior["z"].mean(), model.posterior(u=[1, 2, 5], y=[1, 3, 4])["z"].mean())


@pytest.mark.parametrize("y", [1.0, [1.0, 2.0], [1.0, 2.0, 4.0]])
def test_transition_matrices_given_as_data_match_literal_matrices(y):
    template = "x[row, 2] ~ MultivariateNormal({A} @ prev(x, Normal(0, 1)), {Q}); y ~ Normal(x @ [1, 0], 1)"
    matrices = {"A": [[1, 1], [0, 0.9]], "Q": [[1, 0.2], [0.2, 0.5]]}
    from_data = Model.parse(template.format(A="A", Q="Q")).posterior(y=y, **matrices)
    from_literals = Model.parse(template.format(**matrices)).posterior(y=y)
    for get_marginal in (
        lambda posterior: posterior["x"],
        lambda posterior: posterior.update(y=[5, 6]).update(y=7)["x"],
        lambda posterior: posterior.predict("y", {"day": [1, 2]}),
        lambda posterior: posterior.predict("x", {"day": [1, 2, 3]}),
    ):
        actual, expected = get_marginal(from_data), get_marginal(from_literals)
        assert_allclose([actual.mean(), actual.std()], [expected.mean(), expected.std()], atol=1e-12)
