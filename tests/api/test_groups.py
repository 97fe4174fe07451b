"""Invalid arguments to a fit with `by=`, or to its result, raise `DataError`."""

import pytest

from posteriori import DataError, Model


def test_values_in_place_of_a_column_name_raise():
    with pytest.raises(DataError, match="by= must be the name of a column"):
        Model.parse("m ~ Normal(0, 1); y ~ Normal(m, 1)").posterior(y=[1, 2], by=["a", "b"])


def test_list_as_a_group_label_raises():
    groups = Model.parse("m ~ Gamma(2, 1); y ~ Normal(m, 2)").posterior({"y": [1, 2], "g": ["a", "b"]}, by="g")
    with pytest.raises(DataError, match="not a group"):
        groups.group(["a"])
