"""A problem after exact elimination, with the back-substitutions that recover the eliminated variables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from posteriori.compiler.graph.node import Node, substitute_all
from posteriori.modeling.problem.observation import Observation
from posteriori.modeling.problem.problem import Problem, Variable


class TruncatedSum(NamedTuple):
    """The sum over a count with one value for each row or level, restricted to a window of consecutive values."""

    variable: Variable
    log_density: Node  # the summand in each row or level, as a function of `variable.node`
    minimum_value: Node  # no window starts below this value, and the default window starts at it
    omitted_mass: Node  # an estimate of the fraction of the mass outside the window, summed over the plate
    max_length: int  # the length of the longest window that can be compiled


@dataclass(frozen=True, eq=False)
class ReducedProblem:
    """A problem with fewer latent variables than the model, and the means to recover the others.

    Attributes
    ----------
    problem
        The variables, terms and constraints that remain.
    eliminated_variables
        Each has its conditional distribution, given the variables of `problem` and the eliminated variables before it.
    back_substitutions
        Maps declared variables to expressions in the remaining and the eliminated variables.
    steps
        A description of each elimination, for display.
    conditioning
        For a linear block, its condition number, its standardized residual norm and the condition number of its data,
        which bound its rounding error.
    collinearity_check
        For a linear block with flat priors, the relative distance of each design column from the span of the columns
        before it, and the variable name of each column.
    truncated_sums
        The sums over counts that omit some of their terms.
    factors
        The priors and observations that are not yet in `problem.terms`. It is empty after the `FACTORS` stage.
    """

    problem: Problem
    eliminated_variables: tuple[Variable, ...] = ()
    back_substitutions: Mapping[Node, Node] = field(default_factory=dict)
    steps: tuple[str, ...] = ()
    collinearity_check: tuple[Node, Sequence[str]] | None = None
    truncated_sums: tuple[TruncatedSum, ...] = ()
    factors: tuple[Observation, ...] = ()
    conditioning: tuple[Node, Node, Node] | None = None

    def apply_step(
        self,
        problem: Problem,
        eliminated_variables: Sequence[Variable],
        back_substitutions: Mapping[Node, Node],
        step: str | None,
    ) -> ReducedProblem:
        """Return the result of one more elimination step, which leaves `problem`.

        The new `back_substitutions` are applied to the earlier ones and to the conditional distributions of the
        variables that were eliminated earlier. `step` describes the elimination, for display.
        """
        nodes = [
            *self.back_substitutions.values(),
            *(node for variable in self.eliminated_variables for node in variable.distribution.parameter_nodes),
        ]
        substituted = dict(zip(nodes, substitute_all(nodes, back_substitutions)))
        earlier_substitutions = {node: substituted[value] for node, value in self.back_substitutions.items()}

        def update_conditional(variable: Variable) -> Variable:
            is_unchanged = all(substituted[node] is node for node in variable.distribution.parameter_nodes)
            if is_unchanged:
                return variable
            return variable._replace(distribution=variable.distribution.map_parameters(substituted.__getitem__))

        return replace(
            self,
            problem=problem,
            eliminated_variables=(*eliminated_variables, *map(update_conditional, self.eliminated_variables)),
            back_substitutions=earlier_substitutions | dict(back_substitutions),
            steps=(*self.steps, step) if step else self.steps,
        )

    def apply_factor_step(
        self, step: ReducedProblem, variables: Sequence[Variable], factors: Sequence[Observation]
    ) -> ReducedProblem:
        """Return this problem after a rule of the `FACTORS` stage has left only `variables` and `factors`.

        `step` holds what the rule produced: the new terms, the eliminated variables and their back-substitutions.
        """
        problem = replace(self.problem, variables=tuple(variables), terms=(*self.problem.terms, *step.problem.terms))
        reduced = self.apply_step(problem, step.eliminated_variables, step.back_substitutions, "; ".join(step.steps))
        return replace(reduced, factors=tuple(factors), truncated_sums=(*self.truncated_sums, *step.truncated_sums))
