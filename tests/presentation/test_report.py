"""An HTML report is complete, self-contained, escaped and responsive. All data are simulated."""

import base64
import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from posteriori import Model, PosterioriError
from tests.support.reports import read_report_sections

LABELS = ["<img src=x onerror=\"document.title='changed'\">", "$5 and $6", "=1+1", "東京", "long " * 30]
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
BROWSER_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--allow-file-access-from-files",
    "--dump-dom",
]
# A headless window cannot be as narrow as a phone, so this page measures the report in two iframes.
MEASUREMENT_PAGE = """<!doctype html>
<iframe src="report.html" width="360"></iframe><iframe src="report.html" width="1200"></iframe>
<output></output><script>onload = () => { document.querySelector("output").textContent = JSON.stringify(
  [frames[0], frames[1]].map(({document: page, performance}) => ({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    images: [...page.images].map(image => [image.naturalWidth, image.width, image.x]),
    resources: performance.getEntriesByType("resource").map(entry => entry.name),
    fractionTops: [...page.querySelector("mfrac").children].map(child => child.getBoundingClientRect().top),
    title: page.title, text: page.body.innerText }))) }</script>"""


@pytest.fixture(scope="module")
def report_path(tmp_path_factory):
    """Write the report of a fit with missing values, markup in its labels, and a prior that conflicts with the data."""
    x = np.linspace(0, 5, 20)
    y = x + np.random.default_rng(0).normal(0, 0.5, 20)
    x[3] = y[5] = np.nan
    model = Model.parse("a[g] ~ Normal(0, 5)  # </pre><script>\nb ~ Normal(0, 0.02)\ny ~ Normal(a[g] + b * x, 1 / 2)")
    posterior = model.posterior({"g": LABELS * 4, "x": x, "y": y, "<b>spare": y}, drop_blank_rows=True)
    path = tmp_path_factory.mktemp("report") / "report.html"
    posterior.report(path)
    return path


def test_report_describes_the_data_results_and_checks(report_path):
    sections = read_report_sections(report_path)
    assert list(sections) == ["Model", "Data", "Results", "Plots", "Checks", "Derivation"]
    for phrase in ("y (18 values, 1 blank)", "1 row with a blank predictor", "<b>spare"):
        assert phrase in sections["Data"]
    assert "sensitive to the prior" in sections["Results"]
    assert "does not reproduce" in sections["Results"]
    assert "Predictive check of y" in sections["Checks"]
    assert "b is sensitive to its prior" in sections["Checks"]


def test_report_has_no_scripts_or_external_resources(report_path):
    text = report_path.read_text(encoding="utf-8")
    urls = re.findall(r'<[^>]* (?:src|href)="([^"]*)"', text)
    assert "<script" not in text
    assert "url(" not in text
    assert all(url.startswith("data:") for url in urls)
    svg_text = "".join(base64.b64decode(url.partition(",")[2]).decode() for url in urls)
    assert ">$5 and $6<" in svg_text
    assert ">東京<" in svg_text
    assert "<img" not in svg_text


@pytest.mark.skipif(not BROWSER, reason="needs Chromium on the PATH")
def test_report_renders_at_phone_and_desktop_widths(report_path):
    page_path = report_path.with_name("measurement.html")
    page_path.write_text(MEASUREMENT_PAGE)
    root_flags = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    profile_flag = f"--user-data-dir={report_path.parent / 'profile'}"
    command = [BROWSER, *BROWSER_FLAGS, *root_flags, profile_flag, page_path.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=180, check=True).stdout
    phone, desktop = json.loads(html.unescape(re.search("<output>(.*)</output>", dom, re.S)[1]))
    for layout, column_count in ((phone, 1), (desktop, 2)):
        assert layout["overflow"] == 0
        assert layout["resources"] == []
        assert layout["title"] == "Posterior"
        assert len(layout["images"]) == 4
        assert all(natural_width and width > 300 for natural_width, width, _ in layout["images"])
        assert len({x_offset for *_, x_offset in layout["images"]}) == column_count
        assert layout["fractionTops"][0] < layout["fractionTops"][1]  # The numerator is above the denominator.
        assert all(label in layout["text"] for label in ("<img src=x onerror", *LABELS[1:4]))


def test_invalid_report_path_raises(tmp_path):
    fit = Model.parse("p ~ Beta(1, 1); k ~ Binomial(10, p)").mle({"k": 7})
    for path, pattern in ((tmp_path / "no" / "a.html", "cannot write"), (tmp_path / "a.csv", "end in .html")):
        with pytest.raises(PosterioriError, match=pattern):
            fit.report(path)
