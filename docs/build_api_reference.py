"""Build the API reference into build/api with pdoc. `make api-docs` runs this script."""

from pathlib import Path

import pdoc

import posteriori

MODULE_NAMES = ("posteriori", "posteriori.data", "posteriori.cluster", "posteriori.distributions")
OUTPUT_DIRECTORY = Path("build/api")


def resolve_lazy_exports() -> None:
    """Store every export in the package's namespace, because pdoc does not call a module's `__getattr__`."""
    for name in posteriori.__all__:
        setattr(posteriori, name, getattr(posteriori, name))


def include_inherited_members() -> None:
    """Document the members that a facade inherits from the package's unexported classes, which pdoc would omit."""
    for export in pdoc.doc.Module.from_name("posteriori").members.values():
        if isinstance(export, pdoc.doc.Class):
            members = export.members.values()
            export.own_members = [member for member in members if member.taken_from[0].startswith("posteriori")]


if __name__ == "__main__":
    resolve_lazy_exports()
    include_inherited_members()
    pdoc.render.configure(docformat="numpy", show_source=False)
    pdoc.pdoc(*MODULE_NAMES, output_directory=OUTPUT_DIRECTORY)
