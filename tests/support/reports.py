"""A helper that reads HTML reports."""

import html
import re


def read_report_sections(path):
    """Return the text of each section of a report, without tags, keyed by its heading."""
    sections = re.findall("<h2>(.*?)</h2>(.*?)</section>", path.read_text(encoding="utf-8"), re.S)
    return {heading: html.unescape(re.sub("<[^>]*>", " ", body)) for heading, body in sections}
