"""The facade of a Bayes action, which `Posterior.decide` returns.

It is separate from `api.decisions` so that a decision does not import the code for estimators and tests.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from posteriori.analysis.decisions import bayes_action as core
from posteriori.api.base import Picklable, Result

if TYPE_CHECKING:
    from posteriori.presentation.description import Description


class Decision(core.Decision, Result, Picklable):
    """The `action` that minimizes the posterior expected loss. Ties go to the first action.

    `expected_loss` is a mapping by action, and each of its values has an `error`.
    """

    def _describe(self) -> Description:
        from posteriori.presentation.decisions import describe_decision

        return describe_decision(self)
