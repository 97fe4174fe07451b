"""The facade of a marginal posterior, which indexing a posterior and `predict` return."""

from __future__ import annotations

from posteriori.api.base import Picklable, Plottable
from posteriori.inference.posterior.posterior import PosteriorMarginal


class Marginal(PosteriorMarginal, Plottable, Picklable):
    """The marginal posterior of one expression, with the methods of a frozen SciPy distribution.

    Results are floats for a scalar expression, and otherwise arrays of shape `shape`, against which arguments
    broadcast. `labels` names the levels along the first axis, if that axis is indexed by a factor.
    """

    def _repr_html_(self) -> str:
        from posteriori.presentation.html import render_html
        from posteriori.presentation.posteriors import describe_marginal

        return render_html(describe_marginal(self))
