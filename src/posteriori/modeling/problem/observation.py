"""An observed variable and its likelihood terms."""

from __future__ import annotations

from typing import NamedTuple

from posteriori.compiler.graph.node import Node, substitute
from posteriori.distributions.base import Distribution
from posteriori.modeling.problem.problem import ONE, ZERO, Constraint


class Observation(NamedTuple):
    """A likelihood factor: the density of `distribution` at `value`, with the frequency weight `weight`.

    `log_factor` is added to the log density, and `constraints` must hold. If `distribution` is None, these two alone
    define the likelihood.
    """

    name: str
    distribution: Distribution | None
    value: Node
    weight: Node = ONE
    log_factor: Node = ZERO
    constraints: tuple[Constraint, ...] = ()

    @property
    def nodes(self) -> list[Node]:
        """Every expression on which the likelihood depends."""
        nodes = [self.value, self.weight, self.log_factor, *(constraint.slack for constraint in self.constraints)]
        return nodes + (self.distribution.parameter_nodes if self.distribution else [])

    def substitute(self, replacements: dict[Node, Node]) -> Observation:
        """Return a copy with `replacements` applied to everything except the weight."""
        return self._replace(
            distribution=self.distribution and self.distribution.substitute(replacements),
            value=substitute(self.value, replacements),
            log_factor=substitute(self.log_factor, replacements),
            constraints=tuple(constraint.substitute(replacements) for constraint in self.constraints),
        )
