"""Fixtures that run a test with both the Python and the Arrow implementation of the readers."""

import pytest

from posteriori.data import cell_values, delimited, read


@pytest.fixture(params=["python", "arrow"])
def reader_backend(request, monkeypatch):
    """Lower the size thresholds in the "arrow" run, so that small inputs take the code path of large ones."""
    if request.param == "arrow":
        monkeypatch.setattr(delimited, "ARROW_THRESHOLD_BYTES", 0)
        monkeypatch.setattr(cell_values, "MIN_ARROW_CELL_COUNT", 1)


@pytest.fixture
def read_as_file(reader_backend, tmp_path):
    """Return a function that writes text or bytes to shops.csv and reads that file."""

    def write_and_read(content):
        path = tmp_path / "shops.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read(path)

    return write_and_read
