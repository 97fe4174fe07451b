"""The symbol table of a model: its definitions, their dependency graph, and the checks that need no data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any

from posteriori.errors import ModelError, find_closest_name
from posteriori.modeling.notation.parser import KEYWORDS, Expression, Statement, parse_statements

ROW = "row"  # the axis name that declares one value for each row
# The maximum nesting depth of distribution calls, since each level can double the size of the expression graph.
MAX_DISTRIBUTION_DEPTH = 6
# The minimum string similarity (0 to 1) at which a function is suggested for an unknown name. A lower value gives a
# suggestion for more typos, and more often a wrong one.
MIN_SUGGESTION_SIMILARITY = 0.6

_MULTIVARIATE_FAMILIES = ("Dirichlet", "Multinomial", "MultivariateNormal")
# Names from textbooks and other libraries, with the name that the error message suggests.
_SUGGESTED_NAMES = {
    "N": "Normal",
    "Gaussian": "Normal",
    "U": "Uniform",
    "Exp": "Exponential",
    "ln": "log",
    "sigmoid": "logistic",
    "inv_logit": "logistic",
    "invlogit": "logistic",
    "expit": "logistic",
    "sd": "std",
    "ifelse": "where",
}
# Special cases of the built-in distributions, by their names in lower case without underscores.
_EQUIVALENT_CALLS = {
    "erlang": "Gamma(shape, rate), with an integer shape",
    **dict.fromkeys(("chi2", "chisq", "chisquare", "chisquared"), "Gamma(df / 2, rate=0.5)"),
    **dict.fromkeys(("truncatednormal", "truncnorm"), "Truncated(Normal(mean, sd), lower, upper)"),
    **dict.fromkeys(("zeroinflatedpoisson", "zip"), "Mixture([p, 1 - p], [0, Poisson(rate)])"),
}


def find_names(expression: Expression) -> dict[str, Expression]:
    """Return each name in `expression` with its first reference."""
    references: dict[str, Expression] = {}
    for subexpression in expression.walk():
        if subexpression.kind == "name":
            references.setdefault(subexpression.value, subexpression)
    return references


def _find_prev_references(expression: Expression, argument_index: int) -> list[Expression]:
    """Return the name references inside the given argument of every `prev` call."""
    return [
        subexpression
        for call in expression.find_calls(["prev"])
        for subexpression in call.args[argument_index].walk()
        if subexpression.kind == "name"
    ]


def get_outcome_labels(call: Expression) -> tuple[str, ...] | None:
    """Return the outcome labels if `call` is a `Categorical` of a table, and None otherwise."""
    return call.args[0].value if call.is_call(["Categorical"]) and call.args and call.args[0].kind == "table" else None


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())


class ParsedModel:
    """The checked statements of a model, with their dependency graph.

    `distributions` and `functions` are the names that the model may call.
    """

    def __init__(self, source: str, distributions: Collection[str], functions: Collection[str]) -> None:
        self.source = source
        self.distributions = distributions
        self.functions = functions
        self.traced_functions: dict[str, Any] = {}  # the traces of the user's Python functions, by name

        statements = parse_statements(source)
        self.requirements = [statement for statement in statements if statement.kind == "require"]
        self.statements: dict[str, Statement] = {}
        for statement in statements:
            self._check_statement(statement)
            if statement.kind != "require":
                self.statements[statement.name] = statement
        expressions = {name: statement.expression for name, statement in self.statements.items()}

        # For each definition, the names that it uses, each with its first reference.
        self.dependencies = {name: self._find_dependencies(statement) for name, statement in self.statements.items()}
        # The dependencies of each censored variable without its censoring arguments, which apply only to observations.
        self.uncensored_dependencies = {
            name: find_names(expression.args[0])
            for name, expression in expressions.items()
            if expression.is_call(["Censored"]) and expression.args
        }
        self.topological_order = self._sort_topologically()
        self.is_recursive = any(statement.expression.find_calls(["prev"]) for statement in statements)

        # `stochastic_names` are the definitions that call a distribution. `random_names` adds their descendants.
        self.stochastic_names = {name for name, expression in expressions.items() if self.has_noise(expression)}
        self.random_names = set(self.stochastic_names)
        while (
            children := {
                name for name in self.topological_order if not self.random_names.isdisjoint(self.dependencies[name])
            }
            - self.random_names
        ):
            self.random_names |= children
        if not self.random_names:
            raise ModelError("the model has no random variable", fix="Write one as in `theta ~ Uniform(0, 1)`.")

        # The names that are never defined, and so must come from the data.
        reference_maps = [
            *self.dependencies.values(),
            *(find_names(statement.expression) for statement in self.requirements),
        ]
        self.inputs = {
            name: reference
            for references in reference_maps
            for name, reference in references.items()
            if name not in self.statements
        }
        self.names = {*self.statements, *self.inputs}

        # A (variable, column) pair for each subscript such as `a[county]`.
        self.lookups = {
            (subscript.args[0].value, index.value)
            for statement in statements
            for subscript in statement.expression.walk()
            if subscript.kind == "index" and subscript.args[0].kind == "name"
            for index in subscript.args[1:]
            if index.kind == "name"
        }
        self.index_columns = {column for _, column in self.lookups}
        self.multivariate_names = {name for name, call in expressions.items() if call.value in _MULTIVARIATE_FAMILIES}
        self.labeled_names = {name for name, expression in expressions.items() if get_outcome_labels(expression)}

        # The definitions that use the previous row. Their descendants have the same rows.
        self.state_names: set[str] = set()
        if self.is_recursive:
            self.state_names = {name for name, expression in expressions.items() if expression.find_calls(["prev"])}
        self.outcome_names = self._find_outcomes()

    def has_noise(self, expression: Expression) -> bool:
        """Return True if `expression` contains a distribution call."""
        return bool(expression.find_calls(self.distributions))

    def find_calls(self, names: Collection[str]) -> list[Expression]:
        """Return the calls of the functions or distributions in `names`, in all definitions."""
        return [call for statement in self.statements.values() for call in statement.expression.find_calls(names)]

    def find_ancestors(self, names: Iterable[str], stop: Collection[str] = ()) -> set[str]:
        """Return `names` and their transitive dependencies, without following those of the names in `stop`."""
        visited = set()
        stack = list(names)
        while stack:
            name = stack.pop()
            if name not in visited:
                visited.add(name)
                stack += () if name in stop else self.dependencies.get(name, ())
        return visited

    def quote_name(self, text: str) -> str:
        """Add backticks if the query `text` is exactly a defined name that needs them in a formula."""
        needs_backticks = text in self.statements and (not text.isidentifier() or text in KEYWORDS)
        return f"`{text}`" if needs_backticks else text

    def format_canonical(self, expression: Expression) -> str:
        """Return the text that identifies all occurrences of one formula. Saved files contain these strings.

        Whitespace is removed. If that makes two names or labels equal, their original forms are appended.
        """
        tokens_with_spaces = [
            leaf.value for leaf in expression.walk() if leaf.kind in ("name", "text") and " " in leaf.value
        ]
        is_unambiguous = all(
            self._tokens_by_compact_form.get(_remove_whitespace(token), set()) <= {token}
            for token in tokens_with_spaces
        )
        return _remove_whitespace(expression.span.text) + ("" if is_unambiguous else repr(tokens_with_spaces))

    @cached_property
    def _tokens_by_compact_form(self) -> dict[str, set[str]]:
        """The names and labels in the model, grouped by their text without whitespace."""
        tokens = defaultdict(set)
        for statement in (*self.statements.values(), *self.requirements):
            for leaf in statement.expression.walk():
                if leaf.kind in ("name", "text"):
                    tokens[_remove_whitespace(leaf.value)].add(leaf.value)
        return tokens

    def check_calls(self, expression: Expression) -> None:
        """Raise ModelError for an unknown function, a malformed `prev`, or distributions nested too deeply."""
        self._check_distribution_depth(expression)
        for call in expression.walk():
            if call.kind != "call":
                continue
            if call.value == "prev" and (len(call.args) != 2 or any(call.keywords)):
                fix = "Write it as in prev(x, 0), or prev(x, Normal(0, 10)) if that value is uncertain."
                raise ModelError("prev takes a quantity and its value before the first row", at=call.span, fix=fix)
            if call.value not in self.distributions and call.value not in self.functions:
                raise self.make_unknown_function_error(call)

    def make_unknown_function_error(self, call: Expression) -> ModelError:
        name = call.value
        # A capitalized name denotes a distribution, so functions are candidates only if one matches in lower case.
        is_capitalized = name[:1].isupper() and name.lower() not in self.functions
        candidates = [*self.distributions, *([] if is_capitalized else self.functions)]
        suggested_name = _SUGGESTED_NAMES.get(name) or find_closest_name(name, candidates, MIN_SUGGESTION_SIMILARITY)
        if equivalent := _EQUIVALENT_CALLS.get(name.replace("_", "").lower()):
            fix = f"Write it as {equivalent}."
        elif suggested_name:
            fix = f"Did you mean {suggested_name}?"
        elif is_capitalized:
            fix = f"The distributions are {', '.join(sorted(self.distributions))}. Density defines any other."
        else:
            fix = f"The functions are {', '.join(self.functions)}."
        name_span = call.span._replace(end=call.span.start + len(name))
        return ModelError(f"{name} is not a known distribution or function", at=name_span, fix=fix)

    def _check_statement(self, statement: Statement) -> None:
        """Raise ModelError for a repeated name, or for a right-hand side that is invalid for `~` or `=`."""
        name, expression = statement.name, statement.expression
        if name in self.statements:
            cause = f"{name} is already defined on line {self.statements[name].span.line_number}"
            raise ModelError(cause, at=statement.span, fix="Use another name.")
        self.check_calls(expression)
        is_distribution = expression.is_call(self.distributions)
        if statement.kind == "~" and not is_distribution:
            fix = f"For a formula, write `{name} = ...`."
            raise ModelError("~ needs a distribution on its right", at=expression.span, fix=fix)
        if statement.kind == "=" and is_distribution:
            fix = f"Write `{name} ~ {expression.span.text}`."
            raise ModelError(f"{name} is set equal to a distribution", at=statement.span, fix=fix)
        if statement.kind == "=" and statement.axes:
            fix = f"Write `{name} = ...`; it takes the axes of its formula."
            raise ModelError("a derived quantity has no declared size", at=statement.axes[0].span, fix=fix)

    def _check_distribution_depth(self, root: Expression) -> None:
        stack = [(root, 0)]
        while stack:
            expression, depth = stack.pop()
            depth += expression.is_call(self.distributions)
            if depth > MAX_DISTRIBUTION_DEPTH:
                cause = f"distributions are nested more than {MAX_DISTRIBUTION_DEPTH} deep"
                raise ModelError(
                    cause, at=expression.span, fix="Define the inner distributions in separate statements."
                )
            stack += [(arg, depth) for arg in expression.args if arg.args]

    def _find_dependencies(self, statement: Statement) -> dict[str, Expression]:
        roots = (statement.expression, *statement.axes)
        dependencies = {name: reference for root in roots for name, reference in find_names(root).items()}
        if statement.expression.find_calls(["Density"]):
            dependencies.pop(statement.name, None)  # the argument of the density formula
        return dependencies

    def _find_same_row_dependencies(self, name: str) -> list[str]:
        """Return the definitions that must precede `name`. A value from the previous row creates no cycle."""
        statement = self.statements[name]
        lagged_ids = {id(reference) for reference in _find_prev_references(statement.expression, 0)}
        # An initial value may use observations that descend from `name`, as in prev(h, std(y)^2).
        lagged_ids |= {
            id(reference)
            for reference in _find_prev_references(statement.expression, 1)
            if name in self.find_ancestors([reference.value])
        }
        same_row_names = {
            reference.value
            for root in (statement.expression, *statement.axes)
            for reference in root.walk()
            if reference.kind == "name" and id(reference) not in lagged_ids
        }
        return [
            parent for parent in self.dependencies[name] if parent in same_row_names and parent in self.dependencies
        ]

    def _sort_topologically(self) -> list[str]:
        sorter = TopologicalSorter({name: self._find_same_row_dependencies(name) for name in self.dependencies})
        try:
            return list(sorter.static_order())
        except CycleError as error:
            cycle = error.args[1][::-1]
            raise ModelError(
                f"the definitions are circular: {' needs '.join(cycle)}",
                at=self.dependencies[cycle[0]][cycle[1]].span,
                fix="Define one of them without the others.",
            ) from None

    def _find_outcomes(self) -> list[str]:
        """Return the random quantities on which no stochastic definition depends, in topological order."""
        used_names = self.find_ancestors(parent for name in self.stochastic_names for parent in self.dependencies[name])
        if self.is_recursive:
            # A variable that is used only by its own later rows is still an outcome.
            ancestors = {name: self.find_ancestors([name]) for name in self.stochastic_names}
            used_names -= {
                name
                for name in ancestors
                if all(other in ancestors[name] for other in ancestors if name in ancestors[other])
            }
        return [name for name in self.topological_order if name in self.random_names and name not in used_names]
