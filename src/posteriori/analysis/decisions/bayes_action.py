"""The Bayes action, which minimizes the posterior expected loss, and the expected value of perfect information."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from numbers import Real
from typing import Any

from posteriori.errors import InferenceError, ModelError, PosterioriError
from posteriori.inference.posterior.estimate import NamedResults
from posteriori.inference.posterior.posterior import Posterior
from posteriori.inference.queries.estimate import ValueWithError
from posteriori.modeling.notation.parser import parse_expression

# Relative tolerance within which two expected losses are tied; allows for rounding error.
TIE_RTOL = 1e-13


class Decision:
    """The Bayes action among named alternatives. Ties go to the first action.

    `action` is its name, and `expected_loss` maps each action to a value with a numerical `error`.
    """

    def __init__(self, posterior: Posterior, losses: Any) -> None:
        if not isinstance(losses, Mapping) or not losses:
            fix = 'Write it as in decide({"ship": "-gain", "hold": "0"}).'
            raise PosterioriError("decide takes the loss of each action, by name", fix=fix)
        self.posterior = posterior
        self.losses = {name: _parse_loss(posterior, name, loss) for name, loss in losses.items()}
        self.expected_loss = NamedResults(
            {name: self._compute_expectation(loss) for name, loss in self.losses.items()}, "one of the actions"
        )
        for name, value in self.expected_loss.items():
            if math.isnan(value) or value == -math.inf:
                raise InferenceError(
                    f"the expected loss of {name} does not exist: the tails of {self.losses[name]} are too heavy",
                    fix="Bound the loss, or give the unknowns priors with lighter tails.",
                )
        min_loss = min(self.expected_loss.values())
        if min_loss == math.inf:
            raise InferenceError("every action has an infinite expected loss", fix="Bound the losses.")
        self.action = next(
            name for name, value in self.expected_loss.items() if value <= min_loss + TIE_RTOL * abs(min_loss)
        )

    def _compute_expectation(self, text: str) -> ValueWithError:
        """Return the posterior mean of the scalar formula `text`, with its absolute numerical error."""
        marginal = self.posterior[text]
        if marginal.shape:
            raise ModelError(
                f"the loss {text} has {math.prod(marginal.shape)} values", fix="Reduce it to a scalar with sum()."
            )
        return marginal.mean()

    @property
    def rivals(self) -> list[str]:
        """The other actions whose expected loss is within numerical error of the minimum."""
        best = self.expected_loss[self.action]
        close_actions = [name for name, loss in self.expected_loss.items() if loss - best <= loss.error + best.error]
        return [name for name in close_actions if name != self.action]

    @cached_property
    def value_of_information(self) -> ValueWithError:
        """The expected value of perfect information: the reduction in loss from knowing every unknown before acting."""
        other_losses = [f"({loss})" for name, loss in self.losses.items() if name != self.action]
        if not other_losses:
            return ValueWithError(0.0)
        regret = self._compute_expectation(
            f"max(({self.losses[self.action]}) - {_build_minimum_formula(other_losses)}, 0)"
        )
        return ValueWithError(max(regret, 0.0), regret.error)

    @property
    def error(self) -> float:
        """The largest numerical error of the expected losses."""
        return float(max(loss.error for loss in self.expected_loss.values()))


def _build_minimum_formula(formulas: list[str]) -> str:
    """Return a formula for the minimum of `formulas`, as a balanced tree that stays within the nesting limit."""
    half = len(formulas) // 2
    return (
        f"min({_build_minimum_formula(formulas[:half])}, {_build_minimum_formula(formulas[half:])})"
        if half
        else formulas[0]
    )


def _parse_loss(posterior: Posterior, name: Any, loss: Any) -> str:
    """Validate the loss of the action `name`, and return it as a formula."""
    if isinstance(loss, Real) and math.isfinite(loss):
        return repr(float(loss))
    if not isinstance(loss, str):
        raise ModelError(f"the loss of {name} is {loss!r}, but it must be a formula as text, or a finite number")
    text = posterior.quote_name(loss)
    expression = parse_expression(text)
    if posterior.planner.parsed_model.has_noise(expression):
        fix = "Give that distribution a name in the model, so that every action uses the same draw."
        raise ModelError(f"the loss of {name} contains a distribution", at=expression.span, fix=fix)
    return text
