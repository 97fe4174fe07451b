"""Facts about the provenance of a fit: its input data and its inference method."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from posteriori.presentation.formatting import format_count, format_label, format_list
from posteriori.presentation.tables import Fact

if TYPE_CHECKING:
    from posteriori.inference.posterior.posterior import Posterior
# Error, in posterior sds, below which it is reported as rounding error.
MAX_ROUNDING_ERROR = 1e-12


def build_data_facts(posterior: Posterior, observed: Mapping[str, tuple[int, int]] | None) -> list[Fact]:
    """Return the facts about the data. `observed` maps each name to its counts of used and missing values.

    For groups, pass None to list only the names, since the counts differ between groups.
    """
    data_report = posterior.data_report
    if observed is None:
        observed_fact = Fact("observed", list(posterior.observed), "observed", format_list(list(posterior.observed)))
    else:
        observed_texts = [
            f"{name} ({format_count(used_count, 'value')}{f', {missing_count:,} blank' if missing_count else ''})"
            for name, (used_count, missing_count) in observed.items()
        ]
        counts = {
            name: {"used": used_count, "blank": missing_count} for name, (used_count, missing_count) in observed.items()
        }
        observed_fact = Fact(
            "observed", counts, "observed", format_list(observed_texts) or "nothing, so this is the prior"
        )
    input_texts = [
        name if isinstance(value, tuple) else f"{name} = {format_label(value)}"
        for name, value in posterior.inputs.items()
    ]
    inherited_text = (
        f"{format_list(data_report.inherited_names)} (from the earlier data)" if data_report.inherited_names else ""
    )
    return [
        observed_fact,
        Fact("given", list(posterior.inputs), "given", format_list(input_texts)),
        Fact("unknown", posterior.unknowns, "unknown", format_list(posterior.unknowns) or "nothing"),
        Fact("unused", data_report.unused_names, "unused", format_list(data_report.unused_names)),
        build_dropped_rows_fact(data_report.dropped_row_count),
        Fact("carried", data_report.inherited_names, "carried", inherited_text),
    ]


def build_dropped_rows_fact(row_count: int) -> Fact:
    return Fact(
        "dropped_rows",
        row_count,
        "dropped",
        f"{format_count(row_count, 'row')} with a blank predictor" if row_count else "",
    )


def build_method_facts(method: str, steps: Sequence[str], error: float, scope_suffix: str = "") -> list[Fact]:
    """Return the facts about the method, its steps and its error bound, in that order."""
    if error < MAX_ROUNDING_ERROR:
        error_text = "rounding only"
    elif error < float("inf"):
        error_text = f"{error:.2g} posterior sds at most in each mean and sd{scope_suffix} (95% bound)"
    else:
        error_text = "not known"
    return [
        Fact("method", method, "method", method),
        Fact("steps", steps, "steps", "\n".join(steps)),
        Fact("error", error, "error", error_text),
    ]
