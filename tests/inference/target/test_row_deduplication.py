"""Tests that merging duplicate rows preserves the log density and its gradient. All data are simulated."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from posteriori import Model
from posteriori.inference.target.row_deduplication import deduplicate_rows


@pytest.mark.parametrize(
    ("text", "max_distinct_count"),
    [
        ("b[4] ~ Normal(0, 1); k ~ Poisson(exp(b[0] + b[1] * x + b[2] * x^2 + b[3] * g))", 24),
        ("s ~ HalfNormal(1); a[g] ~ Normal(0, s); b ~ Normal(0, 1); k ~ Bernoulli(logistic(a[g] + b * x))", 24),
        ("b[4] ~ Normal(0, 1); z[row] ~ Bernoulli(logistic(b[3] * g)); k ~ Poisson(exp(b[z] + b[2] * x))", 24),
        ("b[4] ~ Normal(0, 1); k ~ Bernoulli(logistic(b[0] + b[1] * cumsum(x * b[2] + b[3]) / 300))", None),
    ],
)
def test_deduplication_preserves_the_density_and_its_gradient(text, max_distinct_count):
    rng = np.random.default_rng(0)
    data = {"x": rng.integers(3, size=300) - 1.0, "g": rng.integers(4, size=300), "k": rng.integers(2, size=300)}
    target = Model.parse(text).posterior(data, tolerance=0.3)._core.state.points.solution.target
    deduplicated = deduplicate_rows(target)
    coordinates = rng.normal(size=(target.dimension, 5, 1))
    subproblem_indices = np.zeros(1, np.intp)
    for actual, expected in zip(
        deduplicated.value_and_gradient(coordinates, subproblem_indices),
        target.value_and_gradient(coordinates, subproblem_indices),
    ):
        assert_allclose(actual, expected, rtol=1e-10)
    lengths = [
        size for plate, size in deduplicated.data.plate_lengths.items() if str(plate.label).startswith("distinct")
    ]
    assert 0 < max(lengths) <= max_distinct_count if max_distinct_count else not lengths
