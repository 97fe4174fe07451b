"""Translation of `~` statements and anonymous noise into latent variables, with their plates, levels and shapes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from posteriori.compiler.graph.elementwise import equal, where
from posteriori.compiler.graph.node import (
    Node,
    Shape,
    infer_plate,
    make_data_leaf,
    make_plate_indices,
    rebuild_node,
    walk_graph,
)
from posteriori.compiler.graph.plates import Plate, Scope, is_row_plate
from posteriori.distributions import Categorical, Mixture, PointMass
from posteriori.distributions.base import Distribution
from posteriori.errors import ModelError, SourceSpan
from posteriori.modeling.binding.binding import make_level_plate
from posteriori.modeling.binding.input_keys import GroupingFactor, InputKey, InputKind
from posteriori.modeling.notation.parser import Expression, Statement
from posteriori.modeling.notation.symbol_table import ROW
from posteriori.modeling.problem.problem import VariableKind, make_variable
from posteriori.modeling.translation.checks import make_parameter_checks
from posteriori.modeling.translation.distribution_calls import align_with_value, evaluate_size, get_batch_shape
from posteriori.modeling.translation.expressions import align_nodes, check_shape, convert_to_vector
from posteriori.modeling.translation.observations import observe_random_statement
from posteriori.modeling.translation.row_plates import infer_row_plate, is_row_column

if TYPE_CHECKING:
    from posteriori.modeling.translation.translator import Translator

# The maximum number of rows of a random matrix whose elements are jointly constrained, which bounds the graph size.
MAX_MATRIX_DIMENSION = 100


def translate_declared_axes(translator: Translator, statement: Statement) -> tuple[Plate | None, GroupingFactor, Shape]:
    """Classify each axis on the left of `statement` as `row`, a grouping factor or a size."""
    binding = translator.binding
    plate: Plate | None = None
    factor: list[tuple[str, ...]] = []
    shape: list[int] = []
    for axis in statement.axes:
        operands = [subexpression for subexpression in axis.walk() if subexpression.kind != "|"]
        has_only_inputs = all(
            operand.kind == "name" and operand.value not in translator.parsed_model.statements for operand in operands
        )
        if has_only_inputs and axis.value == ROW and not shape and not factor:
            column_plates = (
                layout.plate for name, layout in binding.layouts.items() if is_row_column(translator, name)
            )
            default_plate = next(column_plates, None)
            plate = infer_row_plate(translator, statement.name) or default_plate
        elif has_only_inputs and translator.is_factor(statement.name, operands):
            if shape or plate or (factor and (len(operands) > 1 or len(factor[0]) > 1)):
                fix = "Write it as a[county, 2], a[county, year] or skill[home | away]."
                raise ModelError("these axes cannot be combined", at=axis.span, fix=fix)
            factor.append(tuple(operand.value for operand in operands))
        else:
            shape.append(evaluate_size(translator, axis))
    check_shape(shape, statement.name, statement.span)
    if factor:
        align_nodes(translator, [translator.make_column_input(columns[0]) for columns in factor], statement.span)
        binding.register_factor(tuple(factor))
        plate = make_level_plate(binding.scope, tuple(factor))
    return plate, tuple(factor), tuple(shape)


def is_factor_axis(translator: Translator, variable_name: str, names: list[Expression]) -> bool:
    """Return True if `names` are columns, or a scalar by which the model indexes the variable.

    Any other scalar is a size.
    """
    for name in names:
        translator.translate_name(name)  # raises if the name is undefined
    if not all(translator.is_data(name.value) for name in names):
        return False
    column = names[0].value
    is_column = bool(translator.binding.layouts[column].plate)
    return len(names) > 1 or is_column or (variable_name, column) in translator.parsed_model.lookups


def translate_random_statement(translator: Translator, statement: Statement) -> Node:
    """Translate a `~` statement into an observation if it is in the data, and into a latent variable otherwise."""
    name, span, call = statement.name, statement.span, statement.expression
    plate, factor, shape = translator.translate_axes(statement)
    is_observed = translator.is_data(name)
    is_censored = call.value == "Censored" and call.args and call.args[0].value in translator.parsed_model.distributions
    if is_censored and not is_observed:
        call = call.args[0]  # censoring applies to observations, so a latent variable has the uncensored value
    distribution = translator.translate_distribution(call)
    if is_observed:
        if factor:
            raise ModelError(
                f"{name} is in the data, so it has one value per row", at=span, fix=f"Write `{name} ~ ...`."
            )
        return observe_random_statement(translator, statement, distribution, shape)

    if factor:
        translator.factors[name] = factor
        distribution = distribution.map_parameters(lambda node: _convert_to_levels(translator, node, factor, statement))
    elif shape and not plate:
        distribution = distribution.map_parameters(lambda node: convert_to_vector(translator, node))
    elif plate:
        template = make_data_leaf(("layout",), plate, shape + distribution.event_shape)
        distribution = align_with_value(translator, distribution, template, span)
    parameter_plate = infer_plate(*distribution.parameter_nodes)
    if parameter_plate and not plate:
        _check_implicit_plate(translator, statement, parameter_plate)
    shape = _resolve_shape(statement, distribution, shape, has_plate=bool(factor or plate))
    key = (translator.binding.scope, name)
    return register_latent(
        translator, name, key, distribution, plate or parameter_plate, shape, statement.expression.span
    )


def _resolve_shape(statement: Statement, distribution: Distribution, shape: Shape, has_plate: bool) -> Shape:
    """Return the element shape of a latent variable, from its declared `shape` and its distribution."""
    batch_shape, event_shape = get_batch_shape(distribution), distribution.event_shape
    draw_shape = batch_shape + event_shape
    if not shape:
        return draw_shape
    if event_shape and shape[-len(event_shape) :] != event_shape:
        if has_plate and len(shape) > len(batch_shape):
            raise ModelError(
                f"{statement.name} is declared with {shape[-1]} elements, "
                f"but its {distribution.name} has {draw_shape[-1]}",
                at=statement.span,
            )
        shape += event_shape
    if shape[len(shape) - len(draw_shape) :] != draw_shape:
        cause = f"{statement.name} is declared with {shape[-1]} elements, but its parameters have {draw_shape[-1]}"
        raise ModelError(cause, at=statement.span)
    return shape


def _check_implicit_plate(translator: Translator, statement: Statement, plate: Plate) -> None:
    """Raise ModelError if observations depend on a variable that omits the `plate` over which its parameters vary."""
    name, parsed_model = statement.name, translator.parsed_model
    observed_names = (column for column in translator.binding.layouts if column in parsed_model.statements)
    if not translator.fix_observed and name in parsed_model.find_ancestors(observed_names):
        axis = ROW if is_row_plate(plate) else plate.label
        fix = (
            f"If it is a separate latent variable for each, write {name}[{axis}] ~ ...; "
            "if it was observed, add it to the data."
        )
        raise ModelError(
            f"{name} is a single latent variable, but its parameters vary by {axis}", at=statement.span, fix=fix
        )


def _convert_to_levels(translator: Translator, parameter: Node, factor: GroupingFactor, statement: Statement) -> Node:
    """Rebuild a prior parameter that varies by row with one value for each level of `factor`."""
    name, span, scope = statement.name, statement.span, translator.binding.scope
    plate = make_level_plate(scope, factor)
    if not is_row_plate(parameter.plate):
        align_nodes(translator, [parameter, make_plate_indices(plate)], span, [len(parameter.shape), 0])
        return parameter
    if len(factor[0]) > 1:
        raise ModelError(f"the prior of {name} cannot use columns, as its levels come from several", at=span)
    align_nodes(translator, [parameter, translator.make_column_input(factor[0][0])], span, [len(parameter.shape), 0])
    level_index = tuple((True, columns[0]) for columns in factor)
    level_codes_key = InputKey(InputKind.LEVEL_INDEX, factor=factor, level_index=level_index)
    replacements: dict[Node, Node] = {}
    for node in walk_graph([parameter], lambda node: node.plate == parameter.plate):
        if node.plate != parameter.plate:
            continue
        if node.op == "data":
            if (
                node is make_plate_indices(parameter.required_plate)
                or node.attr._replace(scope=Scope.FITTED) == level_codes_key
            ):
                replacements[node] = make_plate_indices(plate)
            else:
                key = InputKey(InputKind.LEVEL_VALUE, name, scope, factor=factor, node=node)
                replacements[node] = make_data_leaf(key, plate, node.shape, node.bounds)
        elif node.op in ("placeholder", "to_rows", "cumsum_rows"):
            raise ModelError(f"the prior of {name} uses a quantity that has one value per row", at=span)
        else:
            replacements[node] = rebuild_node(node, [replacements.get(arg, arg) for arg in node.args])
    return replacements[parameter]


def register_latent(
    translator: Translator,
    name: str,
    key: Any,
    distribution: Distribution,
    plate: Plate | None,
    shape: Shape,
    span: SourceSpan,
    kind: VariableKind = VariableKind.DECLARED,
) -> Node:
    """Register a latent variable and return its node. A mixture with point masses becomes several variables."""
    check_shape(shape, name, span)
    if len(distribution.event_shape) > 1 and shape[-1] > MAX_MATRIX_DIMENSION:
        cause = f"{name} has {shape[-1]} rows, and the limit for {distribution.name} is {MAX_MATRIX_DIMENSION}"
        raise ModelError(cause, at=span)
    if distribution.has_atoms and not isinstance(distribution, Mixture):
        fix = "Truncate the components instead, and choose their weights explicitly."
        raise ModelError(f"{name} is latent, so a mixture with a point mass cannot be truncated", at=span, fix=fix)
    translator.checks += make_parameter_checks(distribution, name, span, is_observed=False)
    if not distribution.has_atoms:
        latent = make_variable(name, key, distribution, plate, shape)._replace(kind=kind)
        translator.variables.append(latent)
        if distribution.labels:
            translator.labels[latent.node] = distribution.labels
        return latent.node

    # No density covers both a point mass and a continuous component, so the component index is a latent variable.
    indicator = register_latent(
        translator,
        f"the component of {name}",
        (key, "choice"),
        Categorical(distribution.parameters["weights"]),
        plate,
        shape,
        span,
        VariableKind.MIXTURE_INDICATOR,
    )
    translator.variables[-1] = translator.variables[-1]._replace(mixture_name=name)
    component_values = [
        component.parameter_nodes[0]
        if isinstance(component, PointMass)
        else register_latent(translator, name, (key, index), component, plate, shape, span, kind)
        for index, component in enumerate(distribution.inner_distributions)
    ]
    result = component_values[0]
    for index, component_value in enumerate(component_values[1:], 1):
        result = where(equal(indicator, index), component_value, result)
    return result


def translate_noise_call(translator: Translator, call: Expression) -> Node:
    """Translate a distribution call inside an expression. In a derived or observed statement it is drawn per row."""
    distribution = translator.translate_distribution(call)
    statement = translator.current_statement
    plate = infer_plate(*distribution.parameter_nodes)
    may_use_statement_rows = not plate and not translator.is_in_initial_value
    if may_use_statement_rows and statement and (statement.kind == "=" or translator.is_data(statement.name)):
        plate = infer_row_plate(translator, statement.name)
    if plate and is_row_plate(plate):
        template = make_data_leaf(("layout",), plate, distribution.event_shape)
        distribution = align_with_value(translator, distribution, template, call.span)
    shape = get_batch_shape(distribution) + distribution.event_shape
    return register_noise(translator, call.span, distribution, plate, shape)


def register_noise(
    translator: Translator, call_span: SourceSpan, distribution: Distribution, plate: Plate | None, shape: Shape
) -> Node:
    """Register the anonymous variable of the distribution call at `call_span`, and return its node."""
    name = f"the noise {call_span.text}"
    key = (translator.binding.scope, call_span)
    node = register_latent(translator, name, key, distribution, plate, shape, call_span, VariableKind.ANONYMOUS_NOISE)
    if translator.variables and translator.variables[-1].node is node:  # false for a mixture with point masses
        translator.variables[-1] = translator.variables[-1]._replace(call_span=call_span)
    return node
