"""Digests are part of saved format 1, so a change in any of them makes users' files unreadable.

The expected keys were written by release 0.1.0. Never regenerate them: add a key migration instead.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from posteriori import Model, load
from posteriori.compiler.graph.node import constant, make_data_leaf
from posteriori.inference.updating.node_digests import index_by_digest

EXPECTED_KEYS_PATH = Path(__file__).parents[2] / "saved" / "format_1_keys.json"
CASES = json.loads(EXPECTED_KEYS_PATH.read_text(encoding="utf-8"))


def read_header(path):
    with path.open("rb") as file:
        header_size = int(file.readline().split()[2])
        return json.loads(file.read(header_size))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_saved_keys_equal_those_of_format_1(case, tmp_path):
    path = tmp_path / "fit.posterior"
    Model.parse(case["model"]).posterior(case["data"], **case["options"]).save(path)
    header = read_header(path)
    assert case["keys"]
    assert sorted(header["statistics" if header["kind"] == "statistics" else "mode"]) == case["keys"]


def test_saved_keys_of_a_density_formula_depend_only_on_its_content(tmp_path):
    data = {"k": [1, 2, 3], "w": [0.2, 0.4, 0.5], "y": [1, 2, 3]}

    def save_keys(formula, comment):
        # A different text prevents the reuse of a cached plan, and so of the same formula object.
        model = Model(f"r ~ Gamma(2, 1); w ~ Density({formula}, lower=0); y ~ Poisson(r * w)  # {comment}")
        model.posterior(data).save(tmp_path / "fit.posterior")
        return set(read_header(tmp_path / "fit.posterior")["statistics"])

    assert save_keys("exp(-k * w^2)", "first") == save_keys("exp(-k * w^2)", "second") != save_keys("exp(-k * w^3)", "")
    assert load(tmp_path / "fit.posterior")["r"].mean() == pytest.approx((2 + 6) / (1 + 1.1))


def test_digests_distinguish_expressions_but_ignore_the_last_bit_of_a_constant():
    x = make_data_leaf(("", "column", "x"))
    assert index_by_digest([x * constant(0.3)]).keys() == index_by_digest([x * constant(np.nextafter(0.3, 1))]).keys()
    assert index_by_digest([x * 0.3]).keys() != index_by_digest([x * 0.31]).keys()
    nearly_equal_nodes = [x - 1e14, x - (1e14 + 1)]
    assert index_by_digest(nearly_equal_nodes) == index_by_digest(nearly_equal_nodes[::-1])
    assert len(index_by_digest(nearly_equal_nodes)) == 2
