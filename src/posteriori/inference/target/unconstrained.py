"""A problem in unconstrained coordinates: the form on which every engine runs.

Each constraint becomes a bound on the last variable that it mentions, so a support may depend on earlier variables. A
constraint that cannot be solved for a bound remains in the density as an indicator term.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from posteriori.compiler.graph.analysis import find_nonsmooth_points, find_peak_hints, prove_concavity
from posteriori.compiler.graph.array_ops import broadcast, list_elements, reduce_sum, reshape, stack, take
from posteriori.compiler.graph.autodiff import NoDerivativeError, differentiate
from posteriori.compiler.graph.elementwise import absolute, add_n, maximum, minimum
from posteriori.compiler.graph.inversion import invert_expression
from posteriori.compiler.graph.node import (
    SMALLEST_POSITIVE,
    Node,
    constant,
    rebuild_node,
    substitute,
    substitute_all,
    walk_graph,
)
from posteriori.compiler.runtime.program import Program
from posteriori.distributions import Distribution, Normal
from posteriori.distributions.multivariate import MultivariateNormal
from posteriori.errors import InferenceError
from posteriori.inference.target.transforms import (
    Transform,
    build_transform,
    count_coordinates,
    has_joint_constraint,
    transform_joint_coordinates,
)
from posteriori.modeling.problem.problem import (
    ZERO,
    Constraint,
    Problem,
    Variable,
    derive_bounds,
    make_order_constraints,
    make_variable,
)
from posteriori.numerics.segments import EPSILON

T = TypeVar("T")

MAX_SCALARIZED_ELEMENTS = 64  # the longest vector that is split into scalars; bounds the size of the graph
# The largest dimension for quadrature, whose cost is exponential in it. Up to it, vectors are split into scalars.
MAX_QUADRATURE_DIMENSION = 3


class TransformedVariable(NamedTuple):
    """A continuous latent variable with the bijector from its unconstrained coordinates."""

    variable: Variable
    transform: Transform

    @property
    def coordinate(self) -> Node:
        return self.transform.coordinate


class EnumeratedVariable(NamedTuple):
    """A discrete latent variable, with bounds that depend on the data and on earlier discrete variables."""

    variable: Variable
    bounds_program: Program


def get_element_distribution(distribution: Distribution, shape: tuple[int, ...], index: int) -> Distribution:
    """Return the distribution of the element at flat `index` of an array with independent elements."""
    return distribution.map_parameters(
        lambda node: take(reshape(broadcast(node, node.plate, shape), (math.prod(shape),)), index)
    )


def _scalarize_vectors(problem: Problem, include_jacobian: bool) -> tuple[Problem, dict[Node, Node]]:
    """Split short vectors into scalars if they are discrete, constrained by element, or small enough for quadrature.

    Return the new problem and a map from each split vector to its expression in the scalars.
    """
    is_low_dimensional = sum(count_coordinates(variable) for variable in problem.variables) <= MAX_QUADRATURE_DIMENSION
    terms = list(problem.terms)
    replacements: dict[Node, Node] = {}
    variables = []
    for variable in problem.variables:
        node = variable.node
        has_unsolved_constraint = any(
            node in constraint.slack.placeholders and constraint.solve_for_bounds(node) is None
            for constraint in problem.constraints
        )
        is_separable = not variable.distribution.event_shape or isinstance(variable.distribution, MultivariateNormal)
        if (
            node.shape
            and is_separable
            and not node.plate
            and node.size <= MAX_SCALARIZED_ELEMENTS
            and (is_low_dimensional or has_unsolved_constraint or variable.distribution.is_discrete)
        ):
            element_distributions = [
                variable.distribution.get_element_marginal(i)
                if variable.distribution.event_shape
                else get_element_distribution(variable.distribution, node.shape, i)
                for i in range(node.size)
            ]
            scalars = [
                make_variable(f"{variable.name}[{i}]", (node.attr, i), distribution or variable.distribution, None, ())
                for i, distribution in enumerate(element_distributions)
            ]
            replacements[node] = reshape(stack(*(scalar.node for scalar in scalars)), node.shape)
            variables += scalars
        elif is_low_dimensional and has_joint_constraint(variable.distribution) and not node.plate:
            scalars = [
                make_variable(variable.name, (node.attr, i), Normal(0, 1), None, ())
                for i in range(count_coordinates(variable))
            ]
            replacements[node], log_jacobian = transform_joint_coordinates(
                variable, [scalar.node for scalar in scalars]
            )
            variables, terms = variables + scalars, terms + [log_jacobian] * include_jacobian
        else:
            variables.append(variable)
    if not replacements:
        return problem, replacements
    constraints = _scalarize_constraints(problem.constraints, replacements)
    scalarized = replace(problem, variables=tuple(variables), terms=tuple(terms), constraints=tuple(constraints))
    return scalarized.substitute(replacements), replacements


def _scalarize_constraints(constraints: Sequence[Constraint], replacements: dict[Node, Node]) -> list[Constraint]:
    """Split short vector constraints into one per element, and drop the constraints that always hold."""
    scalarized = []
    for constraint in constraints:
        if constraint.indicator.bounds[0] == 1:
            continue
        if constraint.slack.shape and constraint.slack.size <= MAX_SCALARIZED_ELEMENTS:
            slacks = list_elements(substitute(constraint.slack, replacements))
            masks = list_elements(broadcast(constraint.mask, constraint.mask.plate, constraint.slack.shape))
            scalarized += [Constraint(slack, constraint.is_strict, mask) for slack, mask in zip(slacks, masks)]
        else:
            scalarized.append(constraint)
    return scalarized


def _list_component_centers(distribution: Distribution) -> list[Node]:
    """Return the location of each component of a mixture, or of the distribution itself, where it is known."""
    if distribution.inner_distributions:
        return [
            center for component in distribution.inner_distributions for center in _list_component_centers(component)
        ]
    location_scale = distribution.get_location_scale()
    return [node for node in [location_scale[0] if location_scale else distribution.expectation()] if node]


def _may_be_nonfinite(term: Node) -> bool:
    """Return True unless the operations and bounds of a data-only term show that it is finite."""
    finite_operations = (
        "data",
        "add",
        "sub",
        "neg",
        "mul",
        "multiply_no_nan",
        "minimum",
        "maximum",
        "where",
        "broadcast_plate",
        "sum_rows",
        "lgamma",
        "log_rising",
    )
    return any(
        node.op not in finite_operations and not math.isfinite(node.bounds[1] - node.bounds[0])
        for node in walk_graph([term])
    )


def _check_enumerable(discrete: Sequence[Variable]) -> None:
    """Raise InferenceError if a discrete variable is still an array after elimination and scalarization."""
    for variable in discrete:
        if not variable.is_scalar:
            raise InferenceError(
                f"{variable.name} has too many joint values to sum over",
                fix=f"A discrete variable per row or level needs at most {MAX_SCALARIZED_ELEMENTS} values or a "
                "standard count distribution, and no formula or query may couple its elements.",
            )


def _absorb_constraints(
    continuous: Sequence[Variable], constraints: Sequence[Constraint]
) -> tuple[dict[Node, tuple[Node, Node]], Sequence[Constraint]]:
    """Solve constraints for bounds, from the last variable to the first, as in Fourier-Motzkin elimination.

    Return the lower and upper bound of each variable, and the constraints that remain.
    """
    bounds = {}
    for index, variable in reversed(list(enumerate(continuous))):
        later_nodes = {other.node for other in continuous[index + 1 :]}
        usable = [
            constraint
            for constraint in constraints
            if constraint.slack.placeholders.isdisjoint(later_nodes) and not has_joint_constraint(variable.distribution)
        ]
        lower, upper, unsolved = derive_bounds(usable, variable.node)
        # Formulas were simplified using the node's bounds, so the transform must respect them.
        node_lower, node_upper = variable.node.bounds
        lower = maximum(0.0 if node_lower == SMALLEST_POSITIVE else node_lower, lower)
        upper = minimum(node_upper, upper)
        bounds[variable.node] = lower, upper
        # The earlier variables must leave this interval non-empty.
        implied = [
            constraint
            for constraint in make_order_constraints(lower, upper, is_strict=True)
            if not constraint.slack.bounds[0] > 0
        ]
        constraints = [constraint for constraint in constraints if constraint not in usable] + unsolved + implied
    return bounds, constraints


def _build_enumerated_variable(
    discrete: Sequence[Variable], index: int, constraints: Sequence[Constraint]
) -> EnumeratedVariable:
    """Derive the bounds of `discrete[index]` from the constraints that involve no later variable."""
    variable = discrete[index]
    earlier_nodes = [other.node for other in discrete[:index]]
    usable = [
        constraint for constraint in constraints if constraint.slack.placeholders <= {variable.node, *earlier_nodes}
    ]
    lower, upper, _ = derive_bounds(usable, variable.node)
    bounds = [maximum(lower, variable.node.bounds[0]), -maximum(-upper, -variable.node.bounds[1])]
    return EnumeratedVariable(variable, Program(bounds, earlier_nodes))


def _sum_latent_terms(terms: list[Node], coordinates: Sequence[Node]) -> Node:
    """Sum the log density terms, minus a bound on their rounding error if they contain log-gamma functions."""
    log_density = add_n(terms)
    if any(node.op == "lgamma" and not node.placeholders.isdisjoint(coordinates) for node in walk_graph(terms)):
        # In the far tails such terms cancel to rounding noise, which must not be mistaken for a mode.
        log_density -= 4 * EPSILON * add_n([absolute(term) for term in terms])
    return log_density


def sum_magnitudes(total: Node) -> Node:
    """Return the sum of the absolute values of the summands of `total`."""
    additive_operations = ("add", "sub", "neg", "where", "sum_rows", "sum_elements")
    magnitudes: dict[Node, Node] = {}
    for node in walk_graph([total], lambda node: node.op in additive_operations):
        operands = [magnitudes.get(arg, arg) for arg in node.args]
        if node.op == "where":
            magnitudes[node] = rebuild_node(node, [node.args[0], *operands[1:]])
        elif node.op in additive_operations:
            magnitudes[node] = rebuild_node(node, operands) if node.op.startswith("sum") else add_n(operands)
        else:
            magnitudes[node] = absolute(node)
    return magnitudes[total]


class UnconstrainedProblem:
    """The log density graph of a problem over its discrete variables and unconstrained coordinates.

    The variable `outermost` becomes the first coordinate. With `include_jacobian=False`, the density is that of the
    variables as declared, as MAP estimation requires.
    """

    def __init__(self, problem: Problem, outermost: Node | None = None, include_jacobian: bool = True) -> None:
        self.source_problem = problem
        self.problem, self.scalarized_vectors = _scalarize_vectors(problem, include_jacobian)
        discrete = [variable for variable in self.problem.variables if variable.distribution.is_discrete]
        _check_enumerable(discrete)
        continuous = [variable for variable in self.problem.variables if not variable.distribution.is_discrete]
        continuous.sort(key=lambda variable: variable.node is not outermost)
        bounds, constraints = _absorb_constraints(continuous, self.problem.constraints)
        self.enumerated = [_build_enumerated_variable(discrete, index, constraints) for index in range(len(discrete))]

        self.transformed: list[TransformedVariable] = []
        self.definitions: dict[Node, Node] = {}  # each continuous variable as a function of the coordinates
        for variable in continuous:
            lower, upper = substitute_all(bounds[variable.node], self.definitions)
            self.transformed.append(TransformedVariable(variable, build_transform(variable, lower, upper)))
            self.definitions[variable.node] = self.transformed[-1].transform.value
        vector_definitions = substitute_all(self.scalarized_vectors.values(), self.definitions)
        self.definitions |= dict(zip(self.scalarized_vectors, vector_definitions))
        self.discrete_nodes = [variable.node for variable in discrete]
        self.coordinates = [block.coordinate for block in self.transformed]
        self.inputs = [*self.discrete_nodes, *self.coordinates]

        self.indicator_constraints = [
            constraint.log_indicator for constraint in constraints if constraint.indicator.bounds[0] != 1
        ]
        self._support_expressions = [bound for pair in bounds.values() for bound in pair] + self.indicator_constraints
        self.has_indicator_constraints = any(
            not term.placeholders.isdisjoint(self.problem.continuous_nodes) for term in self.indicator_constraints
        )
        terms = substitute_all([*self.problem.terms, *self.indicator_constraints], self.definitions)
        terms += [reduce_sum(block.transform.log_jacobian) for block in self.transformed if include_jacobian]
        self.constant_term = add_n([term for term in terms if not term.placeholders])
        # These data-only terms may show that the data are impossible. The others, such as factorials, are needed only
        # for the evidence.
        self.fallible_term = add_n([term for term in terms if not term.placeholders and _may_be_nonfinite(term)])
        self.log_density = _sum_latent_terms([term for term in terms if term.placeholders], self.coordinates)
        self.cache: dict[object, Any] = {}  # graphs and programs derived from this problem; they hold no data
        self.density_program = Program([self.log_density], self.inputs)

    def get_or_build(self, key: Hashable, build: Callable[[], T]) -> T:
        """Return the value cached under `key`, calling `build` on a miss. A result of None is cached too."""
        entry = self.cache.get(key)
        if entry is None:
            entry = (build(),)
            self.cache[key] = entry
        return cast(T, entry[0])

    def replace_density(self, log_density: Node) -> UnconstrainedProblem:
        """Return a shallow copy with another log density over the same inputs, and an empty cache.

        The copy derives its own density program, gradient and concavity conditions. It shares the transforms,
        initializers and breakpoints, which are valid only if the coordinates keep their meaning.
        """
        problem = copy.copy(self)
        for property_name in ("gradient_program", "concavity_conditions"):
            vars(problem).pop(property_name, None)
        problem.cache = {}
        problem.log_density = log_density
        problem.density_program = Program([log_density], self.inputs)
        return problem

    @cached_property
    def constant_magnitude(self) -> Node:
        """The sum of the absolute values of the summands of `constant_term`, which bounds its rounding error."""
        return sum_magnitudes(self.constant_term)

    def to_coordinates(self, nodes: Sequence[Node]) -> list[Node]:
        """Rewrite expressions in the variables as expressions in the coordinates."""
        return substitute_all(nodes, self.definitions)

    @cached_property
    def gradient_program(self) -> Program | None:
        """The program for the log density and its gradient by block, or None if an operation has no derivative."""
        try:
            return Program([self.log_density, *differentiate(self.log_density, self.coordinates)], self.inputs)
        except NoDerivativeError:
            return None

    @cached_property
    def concavity_conditions(self) -> list[Node] | None:
        """Data expressions that prove the log density concave if all are non-negative, or None without a proof."""
        return prove_concavity(self.log_density, self.coordinates)

    @cached_property
    def nonsmooth_points(self) -> list[Node]:
        """Expressions in the variables that are zero where the density is not smooth."""
        return find_nonsmooth_points([*self.problem.terms, *self._support_expressions], self.problem.continuous_nodes)

    @cached_property
    def initializer_program(self) -> Program:
        """The program that maps standard normal inputs to coordinates dispersed roughly like the prior."""
        initial_coordinates: dict[Node, Node] = {}
        for block in self.transformed:
            location_scale = (
                block.variable.distribution.get_location_scale()
                if not block.variable.distribution.event_shape
                else None
            )
            hints = self.to_coordinates(location_scale) if location_scale else [ZERO, constant(1)]
            if not all(
                hint.placeholders <= {*self.discrete_nodes, *initial_coordinates}
                and hint.plate in (None, block.coordinate.plate)
                for hint in hints
            ):
                hints = [ZERO, constant(1)]
            initial_coordinates[block.coordinate] = substitute(block.transform.initializer(*hints), initial_coordinates)
        return Program(list(initial_coordinates.values()), self.inputs)

    @cached_property
    def component_center_programs(self) -> list[tuple[int, Program]]:
        """For each array with a mixture prior: its index, and a program for the centers of the components."""
        programs = []
        for variable_index, block in enumerate(self.transformed):
            if not block.variable.is_scalar and not has_joint_constraint(block.variable.distribution):
                centers = [
                    block.transform.inverse(center)
                    for center in self.to_coordinates(_list_component_centers(block.variable.distribution))
                ]
                coordinate = block.coordinate
                centers = [
                    broadcast(center, coordinate.plate, coordinate.shape)
                    for center in centers
                    if center.plate in (None, coordinate.plate)
                ]
                programs += [(variable_index, Program(centers, self.inputs))] if len(centers) > 1 else []
        return programs

    @cached_property
    def breakpoint_programs(self) -> list[Program | None]:
        """For each scalar variable, a program for the coordinates of likely peaks, kinks and jumps given the others."""
        breakpoint_expressions = [
            *self.nonsmooth_points,
            *self.problem.breakpoint_hints,
            *find_peak_hints(self.problem.terms, self.nonsmooth_points),
        ]
        programs: list[Program | None] = []
        for block in self.transformed:
            node = block.variable.node
            usable = [
                expression
                for expression in breakpoint_expressions
                if node in expression.placeholders and block.variable.is_scalar
            ]
            roots = [
                inverse.value for zero in dict.fromkeys(usable) if (inverse := invert_expression(zero, node, ZERO))
            ]
            hints = [block.transform.inverse(value) for value in self.to_coordinates(roots)]
            hints = [
                hint for hint in dict.fromkeys(hints) if hint.scalar_value is None or np.isfinite(hint.scalar_value)
            ]
            programs.append(Program(hints, self.inputs) if hints else None)
        return programs
