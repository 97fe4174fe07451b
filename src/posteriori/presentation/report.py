"""Rendering of a result as a self-contained HTML page, with no scripts or external resources."""

from __future__ import annotations

import base64
import io
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from html import escape
from importlib.metadata import version
from pathlib import Path

import matplotlib

from posteriori.analysis.checking.predictive import run_predictive_check
from posteriori.analysis.checking.sensitivity import compute_prior_sensitivity
from posteriori.errors import PosterioriError
from posteriori.inference.posterior.groups import Groups
from posteriori.inference.posterior.posterior import Posterior
from posteriori.presentation import html
from posteriori.presentation.describe import describe_result
from posteriori.presentation.description import Description
from posteriori.presentation.explanation import explain_result
from posteriori.presentation.formatting import escape_unprintable, escape_unprintable_lines
from posteriori.presentation.mathml import render_mathml
from posteriori.presentation.plots import build_charts, build_figure
from posteriori.presentation.plots.chart import Chart
from posteriori.presentation.summary_statistics import format_error_reason

# Most plots in a report; limits rendering time and file size.
MAX_PLOT_COUNT = 24
# Most rows that a report shows for each row group of a table.
MAX_REPORT_ROWS = 200
# Most observed variables that get a posterior predictive check; limits the time of a report.
MAX_CHECKED_VARIABLES = 4
# Most values of an observed variable for which a report runs a predictive check; more are too slow.
MAX_CHECKED_ELEMENTS = 200_000
WARNING_FACT_KEYS = ("misfits", "leaning")
DATA_FACT_KEYS = ("observed", "given", "unused", "dropped_rows", "carried", "n")
DIAGNOSTIC_FACT_KEYS = ("method", "steps", "error", "is_narrow", "caution")
CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
STYLESHEET = """
body { font: 16px/1.45 system-ui, sans-serif; color: #222; background: #fff; margin: 0 auto; padding: 1rem;
  max-width: 62rem; overflow-wrap: break-word }
h1 { font-size: 1.6rem; margin: .5rem 0 }
h2 { font-size: 1.15rem; margin: 1.8rem 0 .5rem; border-bottom: 1px solid #ccc }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: .4rem 0 }
th, td { padding: .2rem .8rem .2rem 0; vertical-align: top }
thead th { border-bottom: 1px solid #999 }
thead ~ tbody tr:nth-child(even) { background: #f3f6f8 }
thead ~ tbody td, th { min-width: max-content; white-space: pre !important }
/* A shadow shows the side on which there is more to scroll to. */
section > div[style] { background: linear-gradient(90deg, #0000, #fff 50%) right / 3rem 100% no-repeat local,
  linear-gradient(90deg, #0000, #0004) right / .8rem 100% no-repeat }
.facts td { overflow-wrap: anywhere }
h3 { font-size: 1rem; margin: 1.2rem 0 .2rem }
aside { border-left: 4px solid #d55e00; background: #fdf3ec; padding: .4rem .7rem; margin: .4rem 0 }
pre { overflow-x: auto; background: #f3f6f8; padding: .6rem }
.plots { display: grid; gap: 1.2rem 2rem; grid-template-columns: repeat(auto-fill, minmax(min(24rem, 100%), 1fr)) }
figure { margin: 0; break-inside: avoid }
img { width: 100% }
figcaption, footer, summary { color: #555; font-size: .9rem }
footer { margin-top: 2rem }
@media (max-width: 30rem) { body { font-size: 14px } .facts th, .facts td { display: block; padding: 0 }
  .facts td { margin-bottom: .4rem } }
"""


def _render_figure(chart: Chart, is_unreliable: bool) -> str:
    """Render `chart` as a figure element with an embedded SVG image."""
    image = io.BytesIO()
    # The browser renders the text, because its fonts cover writing systems that Matplotlib's font lacks.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "posteriori"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        build_figure([chart], is_unreliable).savefig(image, format="svg", dpi=170, metadata={"Date": None})
    encoded_image = base64.b64encode(image.getvalue()).decode()
    caption = escape(escape_unprintable(chart.caption))
    image_element = f'<img alt="{caption}" src="data:image/svg+xml;base64,{encoded_image}">'
    return f"<figure>{image_element}<figcaption>{caption}</figcaption></figure>"


def _render_plots(charts: Sequence[Chart], description: Description) -> str:
    figures = "\n".join(_render_figure(chart, bool(description.warning)) for chart in charts)
    return f'<div class="plots">{figures}</div>' if charts else ""


def _render_models(description: Description) -> Iterator[str]:
    for name, text in description.model_sources.items():
        yield html.render_element("h3", name) if name else ""
        source = escape(escape_unprintable_lines(text.replace("\r", "").expandtabs(4).strip("\n")))
        yield f"{render_mathml(text)}<details><summary>As written</summary><pre>{source}</pre></details>"


def _render_body(description: Description) -> list[str]:
    return [
        html.render_facts(description.facts),
        *html.render_tables(description, MAX_REPORT_ROWS),
        *html.render_notes(description.notes),
    ]


def _try_describe_check(title: str, run_check: Callable[[], object]) -> Description:
    """Run and describe a check. If it fails, return a description with the error message."""
    try:
        return describe_result(run_check())
    except PosterioriError as error:
        return Description(title, notes=[f"not made, since {format_error_reason(error)}"])


def _run_checks(posterior: Posterior) -> tuple[list[Description], list[str]]:
    """Run the predictive and prior sensitivity checks. Return their descriptions, and a warning for each finding."""
    checks = []
    for name, (value_count, _) in list(posterior.observed.items())[:MAX_CHECKED_VARIABLES]:
        title = f"Predictive check of {name}"
        skipped_description = Description(
            title, notes=[f"skipped, since {value_count:,} values would take too long; call check() to run it"]
        )
        checks.append(
            skipped_description
            if value_count > MAX_CHECKED_ELEMENTS
            else _try_describe_check(title, partial(run_predictive_check, posterior, name, None, None))
        )
    if posterior.observed and posterior.unknowns:
        checks.append(_try_describe_check("Influence of the prior", partial(compute_prior_sensitivity, posterior, ())))
    findings = [
        (check, fact) for check in checks for fact in check.facts if fact.key in WARNING_FACT_KEYS and fact.value
    ]
    return checks, [f"{check.title}: {fact.text}. See Checks." for check, fact in findings]


def _render_check(check: Description) -> str:
    return "\n".join(
        [html.render_element("h3", check.title), *_render_body(check), _render_plots(build_charts(check)[0], check)]
    )


def _render_sections(description: Description) -> dict[str, list[str]]:
    """Return the HTML fragments of each section, keyed by its heading."""
    charts, plot_notes = build_charts(description, MAX_PLOT_COUNT)
    facts = description.facts
    subject = description.subject
    checks, check_warnings = _run_checks(subject) if isinstance(subject, Posterior) else ([], [])
    reader_notes = subject.data_report.notes if isinstance(subject, Posterior | Groups) else ()
    results = replace(
        description,
        facts=[fact for fact in facts if fact.key not in (*DATA_FACT_KEYS, *DIAGNOSTIC_FACT_KEYS)],
        notes=[note for note in description.notes if note not in reader_notes],
    )
    return {
        "Model": list(_render_models(description)),
        "Data": [
            html.render_facts([fact for fact in facts if fact.key in DATA_FACT_KEYS]),
            *html.render_notes(reader_notes),
        ],
        "Results": [*(html.render_element("aside", warning) for warning in check_warnings), *_render_body(results)],
        "Plots": [_render_plots(charts, description), *html.render_notes(plot_notes)],
        "Checks": [
            html.render_facts([fact for fact in facts if fact.key in DIAGNOSTIC_FACT_KEYS]),
            *map(_render_check, checks),
        ],
        "Derivation": _render_body(explain_result(subject)) if isinstance(subject, Posterior | Groups) else [],
    }


def render_report(description: Description) -> str:
    """Render a complete HTML document, omitting empty sections."""
    title = escape(escape_unprintable(description.title))
    sections = [
        "\n".join([f"<section><h2>{heading}</h2>", *filter(None, fragments), "</section>"])
        for heading, fragments in _render_sections(description).items()
        if any(fragments)
    ]
    head = [
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{CONTENT_SECURITY_POLICY}">',
        f"<title>{title}</title><style>{STYLESHEET}</style>",
    ]
    footer = f"<footer>Made with posteriori {version('posteriori')}.</footer>"
    body = [f"<h1>{title}</h1>", html.render_warning(description), *sections, footer]
    return "\n".join(['<!doctype html>\n<html lang="en"><head>', *head, "</head><body>", *body, "</body></html>\n"])


def write_report(description: Description, path: str | os.PathLike[str]) -> None:
    """Write the report to `path`, which must end in .html or .htm."""
    if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() not in (".html", ".htm"):
        raise PosterioriError(f"a report is a web page, and {path!r} does not end in .html")
    page = render_report(description)
    try:
        Path(path).write_text(page, encoding="utf-8")
    except OSError as error:
        raise PosterioriError(f"cannot write the report {path}: {error.strerror}") from None
