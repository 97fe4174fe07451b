"""Tests that evaluating distributions does not import SciPy, which would slow start-up."""

import subprocess
import sys


def test_densities_gradients_and_moments_do_not_import_scipy():
    script = """
import sys
from posteriori.distributions import FAMILIES, Normal, Truncated
from posteriori.compiler.graph.autodiff import differentiate
from posteriori.compiler.graph.node import make_placeholder
from posteriori.compiler.runtime.program import evaluate

x, t = make_placeholder("x"), make_placeholder("t")
distributions = [Truncated(Normal(t, 1), 0, 3)]
for name, family in FAMILIES.items():
    if name not in ("Truncated", "Censored", "LKJ") and not any(domain.rank for domain in family.domains.values()):
        distributions.append(family(*[t + i for i in range(len(family.domains))]))
for distribution in distributions:
    distribution.log_cdf(x), distribution.log_sf(x), distribution.quantile(x)
    log_density = distribution.log_density(x)
    for node in (log_density, *differentiate(log_density, [t]), distribution.expectation(), distribution.variance()):
        if node is not None:
            evaluate(node, {x: 1.0, t: 0.5})
assert "scipy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
