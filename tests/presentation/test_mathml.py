"""A model is rendered as MathML with correct structure and operator precedence."""

from xml.etree import ElementTree

import pytest

from posteriori import Model

TEMPLATES_BY_TAG = {"mfrac": "frac<{1}|{2}>", "msup": "{1}^<{2}>", "msub": "{1}_<{2}>", "msqrt": "root<{1}>"}


def flatten_mathml(element):
    """Return the text of a MathML element, with fractions, scripts and roots written in angle brackets."""
    texts = [element.text or "", *map(flatten_mathml, element)]
    template = TEMPLATES_BY_TAG.get(element.tag)
    return template.format(*texts) if template else "".join(texts)


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("sigma_y ~ Gamma(2, scale=5)", "σ_<y>∼Gamma(shape=2,scale=5)"),
        ("a[county] ~ Truncated(Normal(mu, 1), lower=0)", "a_<county>∼Truncated(Normal(mean=μ,sd=1),lower=0)"),
        ("u = a - (b - c) * -d", "u=a−(b−c)⋅(−d)"),
        ("u = a - (b + c) - d", "u=a−(b+c)−d"),
        ("u = (a + b) / sqrt(x1) * (a / b)^2", "u=frac<a+b|root<x_<1>>>⋅(frac<a|b>)^<2>"),
        ("u = (-a)^2 - a^b^c + -(a + b)", "u=(−a)^<2>−a^<b^<c>>+(−(a+b))"),
        ("u = (a <= b) * `<i> & $`", "u=(a≤b)⋅<i> & $"),
        ("u = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11][z]", "u=[1,2,3,4,5,…]_<z>"),
    ],
)
def test_statement_is_rendered_with_the_necessary_parentheses(statement, expected):
    root = ElementTree.fromstring(Model.parse(f"{statement}; z ~ Bernoulli(0.5)")._repr_html_())
    assert flatten_mathml(next(root.iter("tr"))) == expected


def test_formula_with_thousands_of_terms_is_rendered():
    assert "<math" in Model.parse("z ~ Normal(0, 1); u = z" + " + 1" * 3000)._repr_html_()
