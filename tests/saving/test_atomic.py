"""A save replaces the file atomically, and an unusable path raises `DataError`."""

import errno
import os
import stat

import pytest

from posteriori import DataError, Model, load, update_saved


@pytest.fixture
def posterior():
    return Model.parse("p ~ Beta(2, 3); k ~ Binomial(n, p)").posterior(k=1, n=2)


def test_unusable_paths_raise(tmp_path, posterior):
    os.mkfifo(tmp_path / "pipe")
    for name in ("pipe", ".", "missing directory/file"):
        with pytest.raises(DataError, match="cannot be read"):
            load(tmp_path / name)
        with pytest.raises(DataError, match="cannot be written"):
            posterior.save(tmp_path / name)
    with pytest.raises(DataError, match="must be a string or a path object"):
        load(3)


def test_failed_write_keeps_the_previous_file(path, posterior, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    posterior.save(path)
    original_content = path.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(DataError, match="fit.posterior cannot be written: No space"):
        update_saved(path, k=1)
    assert path.read_bytes() == original_content
    assert os.listdir(path.parent) == [path.name]


def test_update_preserves_symlinks_and_permissions(path, posterior):
    posterior.save(path)
    path.chmod(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    update_saved(link, k=2)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert load(path).observed == {"k": (2, 0)}
