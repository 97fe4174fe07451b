"""The format-neutral description of a result, from which every output format is rendered."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from posteriori.presentation.tables import Fact, OutputTable


@dataclass(frozen=True, repr=False)
class Description:
    """The facts, tables and notes of a result, as plain data for the renderers."""

    title: str
    facts: Sequence[Fact] = ()
    tables: Sequence[OutputTable] = ()
    notes: Sequence[str] = ()
    warning: str = ""  # included in every output format
    is_complete: bool = True  # False if an explicitly requested query failed
    subject: Any = None  # the result itself, where its plots need more than the tables
    plot_options: Mapping[str, Any] = field(default_factory=dict)  # keyword arguments for the subject's plots
    model_sources: Mapping[str, str] = field(default_factory=dict)  # by model name; "" for a single model

    def attach_subject(self, subject: Any, model_source: str, **options: Any) -> Description:
        """Return a copy with the result, model source and options that plots and reports need."""
        return replace(self, subject=subject, plot_options=options, model_sources={"": model_source})
