"""Optional dependencies are imported only on use, and a missing one raises with its install command."""

import subprocess
import sys

import pytest

from posteriori import Model, PosterioriError


@pytest.mark.parametrize("extra", ["arviz", "pandas", "polars"])
def test_missing_extra_raises_with_the_install_command(extra, monkeypatch):
    posterior = Model.parse("p ~ Beta(1, 1); k ~ Binomial(10, p)").posterior(k=7)
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(PosterioriError, match=rf'pip install "\.\[{extra}\]"'):
        getattr(posterior, f"to_{extra}")()


def test_plain_fit_imports_no_optional_module():
    script = "import sys, posteriori; posteriori.Model.parse('x ~ Normal(0, 1)').posterior(); print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not [name for name in module_names if name.endswith(("checking", "interop", "tracing", "arviz", "pandas"))]
