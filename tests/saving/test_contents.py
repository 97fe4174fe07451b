"""A file with a valid checksum and invalid contents either loads or raises `PosterioriError`."""

import json
from functools import reduce
from operator import getitem

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from posteriori import DataError, PosterioriError, load
from tests.support.saved_files import REFERENCE_DIRECTORY, build_saved_file, parse_saved_file

REFERENCE_PATHS = st.sampled_from(sorted(REFERENCE_DIRECTORY.glob("*.posterior")))
NAMES = st.sampled_from(["k", "x", "y", "r", "b", "n", "shop", "mean(x)", "rows", "statistics", "groups", "m > 9", ""])
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.integers() | st.floats() | NAMES | st.text(max_size=5),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(NAMES, children, max_size=3),
    max_leaves=4,
)
FLOAT64_BYTES = st.floats().map(lambda x: np.float64(x).tobytes()) | st.binary(min_size=8, max_size=8)
# The mutations to apply to a saved file. "replace value" is listed twice to double its probability.
MUTATIONS = st.sampled_from(
    ["delete", "rename key", "copy value", "overwrite number", "swap model", "replace value", "replace value"]
)


def iterate_key_paths(value, prefix=()):
    """Yield the sequence of keys and indices that leads to each value nested in a JSON document."""
    if not isinstance(value, dict | list):
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        yield (*prefix, key)
        yield from iterate_key_paths(value[key], (*prefix, key))


@st.composite
def draw_mutated_file(draw):
    """Draw a mutated reference file. Most have a valid checksum, so that they reach the validation of the contents."""
    content = draw(REFERENCE_PATHS).read_bytes()
    header, blocks = parse_saved_file(content)
    for _ in range(draw(st.integers(1, 2))):
        key_paths = st.sampled_from(list(iterate_key_paths(header)))
        *parent_path, key = draw(key_paths)
        parent = reduce(getitem, parent_path, header)
        mutation = draw(MUTATIONS)
        if mutation == "delete":
            del parent[key]
        elif mutation == "rename key" and isinstance(parent, dict):
            parent[draw(NAMES)] = parent.pop(key)
        elif mutation == "copy value":
            parent[key] = json.loads(json.dumps(reduce(getitem, draw(key_paths), header)))
        elif mutation == "overwrite number":
            offset = 8 * draw(st.integers(0, len(blocks) // 8 - 1))
            blocks = blocks[:offset] + draw(FLOAT64_BYTES) + blocks[offset + 8 :]
        elif mutation == "swap model":
            other_header, _ = parse_saved_file(draw(REFERENCE_PATHS).read_bytes())
            header["model"] = other_header["model"]
        else:
            parent[key] = draw(JSON_VALUES)
    if draw(st.integers(0, 9)) == 9:
        return content[: draw(st.integers(0, len(content)))] + draw(st.binary(max_size=40))
    return build_saved_file(header, blocks)


@settings(max_examples=300, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(draw_mutated_file())
def test_mutated_file_loads_or_raises_a_library_error(path, content):
    path.write_bytes(content)
    try:
        result = load(path)
    except PosterioriError as error:
        assert path.name in str(error)
    else:
        assert hasattr(result, "update")


def test_unrecognized_statistics_raise_with_the_release_that_wrote_them(path):
    header, blocks = parse_saved_file((REFERENCE_DIRECTORY / "counts.posterior").read_bytes())
    header["statistics"] = {digest + "0": block for digest, block in header["statistics"].items()}
    path.write_bytes(build_saved_file(header, blocks))
    with pytest.raises(DataError, match="statistics that this release needs.*\nOpen it with posteriori 0.1.0"):
        load(path)
