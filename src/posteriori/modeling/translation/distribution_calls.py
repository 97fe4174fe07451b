"""Translation of distribution calls into `Distribution` objects whose parameters broadcast together."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from posteriori import distributions
from posteriori.compiler.graph.node import Node, Shape, constant, make_placeholder, substitute, walk_graph
from posteriori.distributions.base import Distribution
from posteriori.errors import ModelError, SourceSpan
from posteriori.modeling.binding.input_keys import InputKind, get_input_kind
from posteriori.modeling.notation.parser import Expression
from posteriori.modeling.notation.symbol_table import get_outcome_labels
from posteriori.modeling.translation.expressions import MAX_ELEMENTS, align_nodes, convert_to_vector, translate_list

if TYPE_CHECKING:
    from posteriori.modeling.translation.translator import Translator

DENSITY_PARAMETERS = ("formula", "lower", "upper")


def _get_parameter_ranks(distribution: Distribution) -> list[int]:
    """Return the number of core axes of each parameter node, including those of inner distributions."""
    return [
        *(distribution.domains[name].rank for name in distribution.parameters),
        *(rank for inner in distribution.inner_distributions for rank in _get_parameter_ranks(inner)),
    ]


def get_batch_shape(distribution: Distribution) -> Shape:
    """Return the element axes along which the parameters describe independent draws."""
    ranks = _get_parameter_ranks(distribution)
    shapes = (node.shape[: len(node.shape) - rank] for node, rank in zip(distribution.parameter_nodes, ranks))
    return max(shapes, key=len, default=())


def align_with_value(translator: Translator, distribution: Distribution, value: Node, span: SourceSpan) -> Distribution:
    """Return `distribution` with its parameters aligned to the plate and shape of `value`."""
    nodes = distribution.parameter_nodes
    ranks = [min(rank, len(node.shape)) for rank, node in zip(_get_parameter_ranks(distribution), nodes)]
    aligned = align_nodes(translator, [value, *nodes], span, [len(distribution.event_shape), *ranks])
    return distribution.map_parameters(dict(zip(nodes, aligned[1:])).__getitem__)


def translate_distribution_call(translator: Translator, call: Expression) -> Distribution:
    """Translate the arguments of `call`, align them, and construct the distribution."""
    if call.value == "Density":
        return _translate_custom_density(translator, call)
    positional: list[Any] = []
    keywords: dict[str, Any] = {}
    nodes: list[Node] = []
    ranks: list[int] = []
    for argument_index, (keyword, argument) in enumerate(zip(call.keywords, call.args)):
        if keyword is None and keywords:
            raise ModelError("a positional argument cannot follow a keyword argument", at=argument.span)
        rank = distributions.get_parameter_rank(call.value, keyword or argument_index)
        value = _translate_argument(translator, call, argument, rank)
        if keyword:
            keywords[keyword] = value
        else:
            positional.append(value)
        for component in value if isinstance(value, list) else [value]:
            if isinstance(component, Node):
                nodes.append(component)
                ranks.append(rank if component is value else 0)
            else:
                nodes += component.parameter_nodes
                ranks += _get_parameter_ranks(component)

    ranks = [min(rank, len(node.shape)) for rank, node in zip(ranks, nodes)]
    replacements = dict(zip(nodes, align_nodes(translator, nodes, call.span, ranks)))
    positional = [_replace_nodes(value, replacements) for value in positional]
    keywords = {keyword: _replace_nodes(value, replacements) for keyword, value in keywords.items()}
    try:
        distribution = distributions.build_distribution(call.value, positional, keywords)
    except ModelError as error:
        raise ModelError(error.cause, at=call.span, fix=error.fix) from None
    if labels := get_outcome_labels(call):
        distribution.labels = labels
    return distribution


def _replace_nodes(argument: Any, replacements: dict[Node, Node]) -> Any:
    """Apply `replacements` to a node, to the parameters of a distribution, or to a list of either."""
    if isinstance(argument, list):
        return [_replace_nodes(component, replacements) for component in argument]
    return replacements[argument] if isinstance(argument, Node) else argument.map_parameters(replacements.__getitem__)


def _translate_argument(
    translator: Translator, call: Expression, argument: Expression, rank: int
) -> Node | Distribution | list[Node | Distribution]:
    """Translate one argument of `call`, for a parameter with `rank` core axes."""

    def is_distribution(expression: Expression) -> bool:
        return expression.is_call(translator.parsed_model.distributions)

    if call.value in ("Truncated", "Censored") and is_distribution(argument):
        return translator.translate_distribution(argument)
    if call.value == "Mixture" and argument.kind == "list" and (not rank or any(map(is_distribution, argument.args))):
        return [
            translator.translate_distribution(component)
            if is_distribution(component)
            else translator.translate_expression(component)
            for component in argument.args
        ]
    if call.value == "Categorical" and argument.kind == "table":
        return translate_list(translator, argument)
    if call.value == "LKJ" and argument is call.args[0] and not call.keywords[0]:
        return constant(evaluate_size(translator, argument))
    node = translator.translate_expression(argument)
    return convert_to_vector(translator, node) if len(node.shape) < rank else node


def _translate_custom_density(translator: Translator, call: Expression) -> Distribution:
    """Translate `Density(formula, lower, upper)`, whose formula is a function of the variable being declared."""
    from posteriori.distributions.custom_density import Density

    statement = translator.current_statement
    arguments = dict(zip((keyword or name for keyword, name in zip(call.keywords, DENSITY_PARAMETERS)), call.args))
    if (
        statement is None
        or len(call.args) > len(DENSITY_PARAMETERS)
        or "formula" not in arguments
        or not set(arguments).issubset(DENSITY_PARAMETERS)
    ):
        fix = "Write it as in theta ~ Density(theta^2, 0, 1)."
        raise ModelError("Density takes a formula and its limits", at=call.span, fix=fix)
    lower = translator.translate_expression(arguments["lower"]) if "lower" in arguments else constant(-math.inf)
    upper = translator.translate_expression(arguments["upper"]) if "upper" in arguments else constant(math.inf)
    placeholder = make_placeholder(("argument", statement.name), bounds=(lower.bounds[0], upper.bounds[1]))
    with translator.enter_density(statement.name, placeholder):
        formula = translator.translate_expression(arguments["formula"])
    if formula.shape or lower.shape or upper.shape:
        raise ModelError("the formula of a Density and its limits must be scalars, not vectors", at=call.span)
    align_nodes(translator, [formula, lower, upper], call.span)
    return Density.from_expression(formula, placeholder, lower, upper, call.span)


def evaluate_size(translator: Translator, expression: Expression) -> int:
    """Evaluate an expression of constants and scalar inputs as the length of an axis."""
    node = translator.translate_expression(expression)
    leaves = [leaf for leaf in walk_graph([node]) if get_input_kind(leaf) is InputKind.COLUMN and not leaf.plate]
    size = substitute(node, {leaf: constant(translator.get_scalar(leaf.attr.name)) for leaf in leaves}).scalar_value
    if size is None or size % 1 or not 1 <= size <= MAX_ELEMENTS:
        description = "is not a constant" if size is None else f"is {size:g}"
        cause = f"the size {description}, but it must be an integer from 1 to {MAX_ELEMENTS:,}"
        raise ModelError(cause, at=expression.span)
    return int(size)
