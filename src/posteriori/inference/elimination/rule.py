"""The interface and the registry of elimination rules.

A rule removes latent variables from a problem exactly, by summing, integrating or maximizing over them. It returns a
smaller problem together with the conditional distributions of the removed variables.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import NamedTuple

from posteriori.compiler.graph.node import Node
from posteriori.compiler.graph.plates import Plate
from posteriori.inference.elimination.reduced_problem import ReducedProblem

TruncationStarts = tuple[tuple[str, tuple[float, ...]], ...]


class EliminationStage(Enum):
    """The form of the density on which a rule works."""

    FACTORS = auto()  # `reduced.factors`: a distribution and a value for each prior and observation, row by row
    TERMS = auto()  # `reduced.problem.terms`: scalars, with sums over the data already hoisted


class EliminationContext(NamedTuple):
    """The options and plate metadata that an elimination rule receives with the problem.

    Attributes
    ----------
    get_length
        Returns the length of a plate. The plan is then reused only for data in which the plate has that length.
    get_row_weight
        Returns the frequency weight of each row of a plate, or None if its rows are not weighted.
    maximize
        Whether to set variables to their conditional mode instead of marginalizing them.
    requires_gradient
        Whether the remaining density must be differentiable by `autodiff`.
    eliminates_continuous, eliminates_discrete
        Whether variables of that kind may be removed.
    excluded_nodes
        Variables that must remain in the problem.
    truncation_length
        The number of terms in a sum over a count variable with unbounded support.
    truncation_starts
        For each such variable whose sum does not start at its minimum, the name and the first value by row or level.
    """

    get_length: Callable[[Plate], int]
    get_row_weight: Callable[[Plate | None], Node | None] = lambda plate: None
    maximize: bool = False
    requires_gradient: bool = False
    eliminates_continuous: bool = True
    eliminates_discrete: bool = True
    excluded_nodes: frozenset[Node] = frozenset()
    truncation_length: int = 0
    truncation_starts: TruncationStarts = ()


class EliminationRule(NamedTuple):
    """An exact transformation of a problem to one with fewer latent variables.

    Attributes
    ----------
    name
        The key in the registry.
    apply
        Returns the result of `reduced.apply_step(...)`, or None if the rule does not apply. It must leave
        `context.excluded_nodes` in the problem.
    order
        Within a stage, rules run once each in increasing order.
    stage
        The form of the density that `apply` expects.
    is_discrete
        Whether the rule removes discrete variables, as opposed to continuous ones.
    supports_maximization
        Whether `apply` honors `context.maximize`. Other rules are skipped in a search for the joint mode.
    preserves_gradient
        Whether the result is differentiable when `context.requires_gradient` is set. Other rules are then skipped.
    """

    name: str
    apply: Callable[[ReducedProblem, EliminationContext], ReducedProblem | None]
    order: float
    stage: EliminationStage = EliminationStage.TERMS
    is_discrete: bool = False
    supports_maximization: bool = False
    preserves_gradient: bool = False

    def is_permitted(self, context: EliminationContext) -> bool:
        """Return True if the declared properties of this rule satisfy what `context` requires."""
        return (
            (context.eliminates_discrete if self.is_discrete else context.eliminates_continuous)
            and (self.supports_maximization or not context.maximize)
            and (self.preserves_gradient or not context.requires_gradient)
        )


RULES: dict[str, EliminationRule] = {}


def register_rule(rule: EliminationRule) -> EliminationRule:
    """Add `rule` to the registry and return it. It applies to every plan that is built afterwards."""
    if rule.name in RULES:
        raise ValueError(f"an elimination rule named {rule.name!r} is already registered")
    RULES[rule.name] = rule
    return rule


def get_rules(stage: EliminationStage) -> list[EliminationRule]:
    """Return the registered rules of `stage`, in the order in which they run."""
    return sorted((rule for rule in RULES.values() if rule.stage is stage), key=lambda rule: rule.order)


def apply_rules(
    reduced: ReducedProblem, context: EliminationContext, rules: Iterable[EliminationRule] | None = None
) -> ReducedProblem:
    """Apply each permitted rule once. By default these are the registered rules of the `TERMS` stage."""
    for rule in get_rules(EliminationStage.TERMS) if rules is None else rules:
        if rule.is_permitted(context):
            reduced = rule.apply(reduced, context) or reduced
    return reduced
