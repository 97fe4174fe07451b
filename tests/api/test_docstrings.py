"""The docstrings from which `make api-docs` builds the API reference are complete."""

import inspect
import re
from functools import cached_property

import pytest

import posteriori
from posteriori import cluster, data

EXPORTS = {name: getattr(module, name) for module in (posteriori, cluster, data) for name in module.__all__}


def list_members():
    """Return each exported function, and each public method and property of an exported class, by qualified name."""
    members = {name: value for name, value in EXPORTS.items() if not inspect.isclass(value)}
    for class_name, exported_class in EXPORTS.items():
        for name in dir(exported_class) if inspect.isclass(exported_class) else ():
            member = getattr(exported_class, name, None)
            function = member.fget if isinstance(member, property) else member
            function = function.func if isinstance(function, cached_property) else function
            is_defined_here = (getattr(function, "__module__", None) or "").startswith("posteriori.")
            if is_defined_here and inspect.isroutine(function) and not name.startswith("_"):
                members[f"{class_name}.{name}"] = member
    return members


def list_documented_parameters(docstring):
    """Return the names in the numpydoc Parameters section of `docstring`."""
    section = re.search(r"^Parameters\n-+\n(.*?)(?=^\w+\n-+$|\Z)", docstring, re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^\S[^:\n]*", section[1], re.MULTILINE) if section else []
    return [name.strip(" *") for heading in headings for name in heading.split(",")]


MEMBERS = list_members()


def test_every_exported_class_has_a_docstring():
    assert not [name for name, value in EXPORTS.items() if not value.__doc__ or value.__doc__.startswith(f"{name}(")]


def test_every_public_member_has_a_docstring():
    assert not [name for name, member in MEMBERS.items() if not inspect.getdoc(member)]


def is_defined_in_api(member):
    function = getattr(member, "fget", None) or getattr(member, "func", member)
    return function.__module__.startswith(("posteriori.api.", "posteriori.cluster."))


@pytest.mark.parametrize("name", [name for name, member in MEMBERS.items() if callable(member)])
def test_the_parameters_section_lists_exactly_the_parameters(name):
    """The section is required in the API package. An inherited method that has one must also match its signature."""
    member = MEMBERS[name]
    docstring = inspect.getdoc(member) or ""
    documented = list_documented_parameters(docstring)
    if documented or (is_defined_in_api(member) and "@private" not in docstring):
        assert sorted(documented) == sorted(inspect.signature(member).parameters.keys() - {"self"})
