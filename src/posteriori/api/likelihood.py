"""The facade of a maximum-likelihood fit, which `Model.mle` returns."""

from __future__ import annotations

from typing import TYPE_CHECKING

from posteriori.analysis.likelihood import fit as core
from posteriori.api.base import Picklable, Result

if TYPE_CHECKING:
    from posteriori.presentation.description import Description


class MaximumLikelihood(core.MaximumLikelihood, Result, Picklable):
    """A maximum-likelihood fit. Index it, or its `standard_error`, with any expression in the parameters."""

    def _describe(self) -> Description:
        from posteriori.presentation.likelihood import describe_fit

        return describe_fit(self)
