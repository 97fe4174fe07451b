"""Deferred imports load a module on first use, and leave the garbage collector as they found it."""

import gc
import sys

import pytest

from posteriori.utils.lazy_import import LazyModule, import_without_collection


@pytest.fixture
def module_name(tmp_path, monkeypatch):
    (tmp_path / "deferred_example.py").write_text("import gc\nWAS_COLLECTING = gc.isenabled()\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield "deferred_example"
    sys.modules.pop("deferred_example", None)


def test_module_is_imported_on_first_use_with_the_collector_paused(module_name):
    module = LazyModule(module_name)
    assert module_name not in sys.modules
    assert module.WAS_COLLECTING is False
    assert gc.isenabled()


def test_failed_import_restores_the_collector():
    with pytest.raises(ModuleNotFoundError):
        import_without_collection("a_module_that_does_not_exist")
    assert gc.isenabled()


def test_objects_that_the_application_froze_stay_frozen(module_name):
    gc.freeze()
    try:
        import_without_collection(module_name)
        assert gc.get_freeze_count() > 0
    finally:
        gc.unfreeze()
