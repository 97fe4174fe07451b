"""Aggregates of the data, such as `mean(x)`, are identified by their exact expression."""

import pytest

from posteriori import Model


def test_aggregates_of_names_or_labels_that_differ_by_a_space_are_distinct():
    model_text = """
        e ~ Normal(0, 1); y ~ Normal(e, 1)
        names = e + mean(`x 1`) - mean(`x1`)
        labels = e + mean(city == "San Jose") - mean(city == "SanJose")
        lags = e + sum(prev(`x 1`, 0) - prev(`x1`, 0))
    """
    data = {"y": [0, 0, 0], "x 1": [10, 20, 30], "x1": [1, 2, 3], "city": ["San Jose", "San Jose", "SanJose"]}
    posterior = Model.parse(model_text).posterior(data)
    # e has posterior mean 0, so the expected means are 20 - 2, 2 / 3 - 1 / 3, and 9 + 18.
    assert [posterior[name].mean() for name in ("names", "labels", "lags")] == pytest.approx([18, 1 / 3, 27])
