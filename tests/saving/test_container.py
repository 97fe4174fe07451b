"""A truncated, corrupt or oversized file raises a `DataError` that names the file and the cause."""

import os
import tracemalloc

import pytest

from posteriori import DataError, Model, load
from posteriori.saving import container
from tests.support.saved_files import REFERENCE_DIRECTORY, build_saved_file


def test_truncation_or_a_flipped_bit_raises_with_the_file_name(path):
    content = (REFERENCE_DIRECTORY / "counts.posterior").read_bytes()
    for offset in [*range(100), *range(100, len(content), 7), len(content) - 1]:
        path.write_bytes(content[:offset])
        with pytest.raises(DataError, match=r"fit\.posterior is damaged: it is truncated"):
            load(path)
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        with pytest.raises(DataError, match=r"fit\.posterior is"):
            load(path)


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        (b"x,y\n1,2\n", "not a saved posterior"),
        (b"posteriori 2 anything", "version 2 .*\nUpgrade"),
        (build_saved_file({}, b"") + b"\n", "too long"),
        (build_saved_file(b"[" * 100_000, b""), "JSON of its header"),
        (build_saved_file({"blocks": [[1 << 28]]}, b""), "entry for blocks"),
        (build_saved_file({"blocks": [[0, 1 << 62]]}, b""), "entry for blocks"),
        (build_saved_file({"blocks": [], "kind": "other"}, b""), "entry for kind"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_file_raises_with_the_cause(path, content, pattern):
    path.write_bytes(content)
    with pytest.raises(DataError, match=rf"fit\.posterior .*{pattern}"):
        load(path)


@pytest.mark.parametrize(
    ("header_size", "blocks_size", "pattern"),
    [(1 << 23, 0, "too large"), (10, 1 << 33, "too large"), (10, 1 << 26, "checksum")],
)
def test_large_invalid_file_is_rejected_in_bounded_memory(path, header_size, blocks_size, pattern):
    with path.open("wb") as file:
        prefix_size = file.write(f"posteriori 1 {header_size} {blocks_size} {'0' * 64}\n".encode())
        file.truncate(prefix_size + header_size + blocks_size)
    tracemalloc.start()
    with pytest.raises(DataError, match=pattern):
        load(path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 1 << 20


def test_posterior_above_the_load_limit_is_not_written(path, monkeypatch):
    monkeypatch.setattr(container, "MAX_BLOCK_BYTES", 16)
    with pytest.raises(DataError, match="too large"):
        Model.parse("m ~ Normal(0, 30); y ~ Cauchy(m, 0.2)").posterior(y=[1, 2, 3]).save(path)
    assert not os.listdir(path.parent)
