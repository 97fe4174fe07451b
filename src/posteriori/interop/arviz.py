"""Export of a posterior to ArviZ: an `InferenceData` before ArviZ 1.0, and an `xarray.DataTree` from 1.0 on."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from posteriori.analysis.checking.draws import MAX_DRAWN_ELEMENTS, JointDraws, count_elements, limit_draw_count
from posteriori.analysis.checking.pointwise import build_pointwise_likelihoods
from posteriori.analysis.checking.predictive import build_replicate, get_observed_values
from posteriori.analysis.checking.rows import expand_counted_rows, require_reliable, restore_rows
from posteriori.compiler.graph.node import Node
from posteriori.compiler.graph.plates import Plate, is_row_plate
from posteriori.errors import ModelError, PosterioriError
from posteriori.inference.posterior.posterior import Posterior
from posteriori.inference.queries.marginal import validate_draw_count
from posteriori.modeling.problem.problem import Variable
from posteriori.utils.arrays import Array
from posteriori.utils.optional_dependencies import import_optional

SAMPLE_DIMENSIONS = ("chain", "draw")
# Maximum number of exported values over all ArviZ groups; bounds memory.
MAX_EXPORTED_ELEMENTS = 2 * MAX_DRAWN_ELEMENTS
GIGABYTES_PER_ELEMENT = 8e-9
# Magnitude up to which float64 represents every integer exactly.
MAX_EXACT_INTEGER = 2**53


class _DatasetBuilder:
    """The variables of each ArviZ group, and the coordinates of their dimensions."""

    def __init__(self, posterior: Posterior, chain_count: int) -> None:
        self._posterior = posterior
        self._chain_count = chain_count
        # Maps a group and a variable name to the (dimensions, values, attributes) from which xarray builds a variable.
        self._variables: dict[str, dict[str, tuple[list[str], Array, dict[str, Any]]]] = {}
        self._coordinates: dict[str, Array] = {}

    def _register_dimension(self, name: str, labels: Array) -> str:
        """Register a dimension and return its name, with underscores appended until it conflicts with no other."""
        reserved_names = (*SAMPLE_DIMENSIONS, "sample", *self._posterior.planner.parsed_model.statements)
        while name in reserved_names or not np.array_equal(self._coordinates.setdefault(name, labels), labels):
            name += "_"
        return name

    def _register_plate(self, plate: Plate, row_indices: Array | None, variable_name: str) -> str:
        """Register the dimension of `plate`, labeled by factor level or by row index, and return its name."""
        binding = self._posterior.binding
        if plate not in binding.factors:
            all_indices = np.arange(self._posterior.state.data.plate_lengths[plate])
            if row_indices is not None and len(row_indices) < len(all_indices):
                return self._register_dimension(f"{variable_name}_row", row_indices)
            name = "row" if len(binding.plates_by_length) < 2 else f"{variable_name}_row"
            return self._register_dimension(name, all_indices)
        factor = binding.factors[plate]
        labels = [
            ", ".join(map(str, level)) if isinstance(level, tuple) else level for level in binding.get_levels(factor)
        ]
        return self._register_dimension("_".join(column for axis in factor for column in axis), np.array(labels))

    def add_variable(self, group: str, name: str, values: Array, node: Node, row_indices: Array | None = None) -> None:
        """Add a variable with the plate and shape of `node`, keeping only `row_indices` if they are given.

        `values` has shape (row_count, *node.shape) or (draw_count, row_count, *node.shape).
        """
        has_draws = values.ndim > len(node.shape) + 1
        if has_draws:
            values = values.reshape(self._chain_count, -1, *values.shape[1:])
        dimensions = [*SAMPLE_DIMENSIONS] if has_draws else []
        row_axis = len(dimensions)
        selection: Array | int = 0  # a scalar index removes the row axis of a variable that has no plate
        if node.plate:
            dimensions.append(self._register_plate(node.plate, row_indices, name))
            selection = np.arange(values.shape[row_axis]) if row_indices is None else row_indices
        for axis, size in enumerate(node.shape):
            dimensions.append(self._register_dimension(f"{name}_dim_{axis}", np.arange(size)))
        outcomes = self._posterior.plan.translator.labels.get(node)
        attributes = {"outcomes": list(outcomes)} if outcomes else {}
        exported_name = f"{name}_" if name in SAMPLE_DIMENSIONS else name
        self._variables.setdefault(group, {})[exported_name] = dimensions, values.take(selection, row_axis), attributes

    def build_datasets(self) -> dict[str, Any]:
        """Return an `xarray.Dataset` for each group."""
        import xarray

        posterior = self._posterior
        attributes = {"inference_library": "posteriori", "method": posterior.method, "error": posterior.error}
        datasets = {}
        for group, variables in self._variables.items():
            dataset = xarray.Dataset(variables, attrs=attributes)
            coordinates = {
                name: self._coordinates.get(str(name), np.arange(size)) for name, size in dataset.sizes.items()
            }
            datasets[group] = dataset.assign_coords(coordinates)
        return datasets


def _evaluate_draws(draws: JointDraws, node: Node) -> Array:
    """Return the draws of `node`, with shape (draw_count, row_count, *node.shape)."""
    return np.moveaxis(draws.evaluate_node(node), (-1, -2), (0, 1))


def _add_constant_data(builder: _DatasetBuilder, posterior: Posterior) -> None:
    """Add the numeric input columns, except those that index a factor and so are already coordinates."""
    parsed_model, binding = posterior.planner.parsed_model, posterior.binding
    factor_columns = {column for factor in binding.factors.values() for axis in factor for column in axis}
    for name in parsed_model.inputs.keys() & binding.columns.keys() - factor_columns:
        if (values := binding.columns[name].copy_values()).dtype != object:
            node = posterior.plan.translator.copy_with_binding(binding).make_column_input(name)
            builder.add_variable("constant_data", name, np.array(values, ndmin=1), node)


def to_arviz(posterior: Posterior, data: Any, draws_per_chain: int, chain_count: int, include_rows: bool) -> Any:
    """Return joint draws from `posterior` in ArviZ's container, reshaped into `chain_count` chains.

    With `include_rows`, it also holds the per-row variables, the data, the pointwise log likelihood and posterior
    predictive replicates. `data` supplies the rows if only sufficient statistics were stored.
    """
    arviz = import_optional("arviz", "to_arviz()")
    draws_per_chain = validate_draw_count(draws_per_chain)
    chain_count = validate_draw_count(chain_count)
    require_reliable(posterior)
    if include_rows:
        usage = "post.to_arviz(data); or leave them out, with rows=False"
        posterior = expand_counted_rows(restore_rows(posterior, data, usage))
    model_nodes = posterior.plan.translator.values
    builder = _DatasetBuilder(posterior, chain_count)
    derived_names = [name for name in posterior.derived_names if not is_row_plate(model_nodes[name].plate)]
    latent_nodes = {
        name: model_nodes[name]
        for name in [*posterior.unknowns, *derived_names]
        if include_rows or not is_row_plate(model_nodes[name].plate)
    }
    observations = posterior.plan.translator.observations if include_rows else []
    with np.errstate(all="ignore"):
        replicate_nodes = {}
        predictive_variables: list[Variable] = []
        for observation in observations:
            with suppress(ModelError):  # some observations, such as censored ones, have no replicates
                replicate_nodes[observation.name], variables, _ = build_replicate(posterior, observation.name)
                predictive_variables += variables
        likelihoods = {
            observation.name: build_pointwise_likelihoods(posterior, [observation.name])[0]
            for observation in observations
        }
        log_likelihood_nodes = [likelihood.log_likelihood for likelihood in likelihoods.values()]
        nodes = [*latent_nodes.values(), *replicate_nodes.values(), *log_likelihood_nodes]
        state = posterior.state.add_predictive_variables(predictive_variables, posterior.state.data)
        draw_count = chain_count * max(limit_draw_count(state, chain_count * draws_per_chain) // chain_count, 1)
        element_count = draw_count * count_elements(nodes, state.data)
        if element_count > MAX_EXPORTED_ELEMENTS:
            raise PosterioriError(
                f"these draws would take {GIGABYTES_PER_ELEMENT * element_count:.1f} GB "
                f"(maximum {GIGABYTES_PER_ELEMENT * MAX_EXPORTED_ELEMENTS:.1f} GB)",
                fix="Request fewer draws, or omit the rows with rows=False. post.loo() has no such limit.",
            )
        draws = JointDraws(state, nodes, draw_count)
        for name, node in latent_nodes.items():
            builder.add_variable(
                "posterior" if posterior.observed else "prior", name, _evaluate_draws(draws, node), node
            )
        for observation in observations:
            name = observation.name
            values_by_group = {"observed_data": get_observed_values(posterior, observation)}
            present_indices = np.flatnonzero(likelihoods[name].counts)
            is_discrete = observation.distribution and observation.distribution.is_discrete
            node = likelihoods[name].log_likelihood
            builder.add_variable("log_likelihood", name, _evaluate_draws(draws, node), node, present_indices)
            if name in replicate_nodes:
                values_by_group["posterior_predictive"] = _evaluate_draws(draws, replicate_nodes[name])
            row_axis = -1 - len(observation.value.shape)
            for group, values in values_by_group.items():
                # ArviZ chooses between a histogram and a density curve by the dtype.
                if is_discrete and (np.abs(values.take(present_indices, row_axis)) < MAX_EXACT_INTEGER).all():
                    values = values.astype(np.int64)
                builder.add_variable(group, name, values, observation.value, present_indices)
        if include_rows:
            _add_constant_data(builder, posterior)
    datasets = builder.build_datasets()
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**datasets)
    import xarray

    return xarray.DataTree.from_dict(datasets)
