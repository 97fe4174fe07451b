"""Summaries convert to pandas and Polars data frames."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from posteriori import Model, PosterioriError

pytest.importorskip("pandas")
pytest.importorskip("polars")


def test_posterior_converts_to_a_frame_with_one_row_per_element_or_outcome():
    posterior = Model.parse('c ~ Categorical({"a": 0.2, "b": 0.8}); x[2] ~ Normal([0, 5][c], 1)').posterior()
    frame = posterior.to_pandas()
    assert_allclose(frame.loc["x[1]", ["mean", "sd"]].astype(float), [4, 5**0.5])  # variance 1 + 25 * 0.2 * 0.8
    assert frame.loc["c"].set_index("outcome")["probability"].to_dict() == pytest.approx({"a": 0.2, "b": 0.8})
    assert posterior.summary().to_polars()["name"].to_list() == frame.index.tolist()
    with pytest.raises(PosterioriError, match="There are: variables"):
        posterior.to_pandas("asked")


def test_frame_of_groups_keeps_labels_and_failures():
    model = Model.parse("p ~ Beta(1, 1); k ~ Binomial(10, p)")
    groups = model.posterior({"k": [7, 11, 1], "coin": [30, 10, 20]}, by="coin")
    pandas_frame = groups.to_pandas()
    polars_frame = groups.to_polars()
    assert pandas_frame.index.tolist() == polars_frame[pandas_frame.index.name].to_list() == [30, 20, 10]
    assert "11" in pandas_frame.loc[10, "reason"]
    assert polars_frame["reason"].null_count() == 2
    assert_allclose([pandas_frame["p.mean"], polars_frame["p.mean"]], [[8 / 12, 2 / 12, np.nan]] * 2)  # (1 + k) / 12
