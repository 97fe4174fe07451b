"""The facades of the model checks: posterior predictive checks, leave-one-out scores and prior sensitivity."""

from __future__ import annotations

from typing import TYPE_CHECKING

from posteriori.analysis.checking import loo, predictive, sensitivity
from posteriori.api.base import Result

if TYPE_CHECKING:
    from posteriori.presentation.description import Description


class PredictiveCheck(predictive.PredictiveCheck, Result):
    """Test statistics of an observed variable against their posterior predictive distributions, indexed by name."""

    def _describe(self) -> Description:
        from posteriori.presentation.checks import describe_predictive_check

        return describe_predictive_check(self)


class LeaveOneOut(loo.LeaveOneOut, Result):
    """The leave-one-out cross-validation score. Subtract two scores of the same rows for their paired difference."""

    def _describe(self) -> Description:
        from posteriori.presentation.checks import describe_leave_one_out

        return describe_leave_one_out(self)


class PriorSensitivity(sensitivity.PriorSensitivity, Result):
    """The power-scaling sensitivity of each latent variable or expression to the priors, indexed by name."""

    @property
    def notes(self) -> list[str]:
        """One sentence for each finding; the list is empty if no posterior is sensitive to a prior."""
        return list(self._describe().notes)

    def _describe(self) -> Description:
        from posteriori.presentation.checks import describe_prior_sensitivity

        return describe_prior_sensitivity(self)
