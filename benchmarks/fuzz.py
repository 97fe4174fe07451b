"""Fuzz the model notation and the saved-posterior format. Any exception other than `PosterioriError` is a bug.

    python benchmarks/fuzz.py parser|fits|saved [--inputs N] [--seed S]

parser  Parse and validate mutated model texts.
fits    Fit the mutated models that still parse to a small table, and query them.
saved   Load and query mutated saved posteriors, with recomputed checksums.

Atheris (`pip install atheris`) does the coverage-guided search. Each distinct crash is printed once, with its input.
"""

import argparse
import contextlib
import copy
import hashlib
import json
import os
import random
import re
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["posteriori.modeling.notation", "posteriori.saving"]):
    import posteriori.saving
    from posteriori import Model, PosterioriError
    from posteriori.distributions import FAMILIES
    from posteriori.modeling.translation.functions import FUNCTIONS

MAX_CPU_SECONDS_PER_INPUT = 8
MAX_ADDRESS_SPACE_BYTES = 6 << 30
MAX_MODEL_BYTES = 160
MAX_SAVED_FILE_BYTES = 4096
PROGRESS_REPORT_COUNT = 50

# These are empirical: byte mutations exercise the error paths, and structured mutations pass validation more often.
PARSER_BYTE_MUTATION_PROBABILITY = 0.6
FIT_BYTE_MUTATION_PROBABILITY = 0.05
SEED_MODEL_PROBABILITY = 0.5
OPERAND_WRAP_PROBABILITY = 0.4
TOKEN_SPLICE_PROBABILITY = 0.1
HEADER_MUTATION_PROBABILITY = 0.6
PAYLOAD_MUTATION_PROBABILITY = 0.3
JSON_DELETION_PROBABILITY = 0.15
JSON_TEXT_MUTATION_PROBABILITY = 0.5

TABLE = {"x": [0.5, 1.5, 2.0], "y": [0.25, 1.0, 3.5], "k": [0, 1, 1], "g": ["u", "v", "u"], "n": 3}
SEED_MODELS = [
    "a ~ Normal(0, 1); y ~ Normal(a * x, 1)",
    "a ~ Beta(2, 2)\nk ~ Binomial(n, a)  # a coin",
    "a ~ Gamma(2, scale=5); k ~ Poisson(a * x)",
    "a ~ Uniform(0, 9); y = a + Uniform(-4, 4)",
    "a[2] ~ Normal(0, 1); y ~ Normal([1, x] @ a, 2); require a[0] < a[-1]",
    "b ~ HalfNormal(1); a[g] ~ Normal(0, b); y ~ Normal(a[g], 1)",
    'a ~ Categorical({"u": 0.9, "v": 0.1}); k ~ Bernoulli({"u": 0.5, "v": 0.8}[a])',
    "a[row] ~ Bernoulli(0.3); y ~ Exponential([1, 2][a])",
    "a ~ Density(a^2, 0, 1); y ~ Mixture([a, 1 - a], [1, LogNormal(0, 1)])",
    "a ~ Truncated(Normal(0, 1), lower=0); y ~ Censored(Weibull(2, a), right=k)",
    "a[row] ~ Normal(prev(a, 0), 1); y ~ Normal(a, 1)",
    "a ~ Dirichlet([1, 1]); k ~ Categorical(a); b = not a[0] > 0.5 and 1 <= n < 4",
    "a ~ DiscreteUniform(1, n); y ~ Laplace(where(x < a, mean(x), sum(x)), 1)",
]
TOKEN_PATTERN = re.compile(r"[\w.]+|\s+|.")
DISTRIBUTION_TOKENS = [*FAMILIES, "Density"]
FUNCTION_TOKENS = list(FUNCTIONS)
OPERATOR_TOKENS = ["+", "-", "*", "/", "^", "@", "<", ">=", "==", " and ", " or ", "|"]
LITERAL_TOKENS = ["0", "1", "2", "0.5", "-1", "1e308", "1e-320", "(0/0)", "(1/0)", '"u"', "[1, 2]"]
OPERAND_TOKENS = [*TABLE, "a", "b", "row", "pi", *LITERAL_TOKENS]
TOKEN_CLASSES = [DISTRIBUTION_TOKENS, FUNCTION_TOKENS, OPERATOR_TOKENS, OPERAND_TOKENS]
JSON_SCALARS = [None, True, 0, 1, -1, 2, 7, 0.5, 10**9, 10**30, 1e308, "", "a", "x", "rows"]
JSON_VALUES = [*JSON_SCALARS, [], [0], [[]], {}, *SEED_MODELS]


class InputTimeoutError(Exception):
    """An input used more than `MAX_CPU_SECONDS_PER_INPUT` of CPU time."""


def raise_timeout(*_):
    raise InputTimeoutError


def mutate_text(text, rng):
    """Replace one to three tokens, usually by tokens of the same class, so that the result still parses."""
    tokens = TOKEN_PATTERN.findall(text) or [""]
    for _ in range(rng.randint(1, 3)):
        index = rng.randrange(len(tokens))
        token_class = next((candidates for candidates in TOKEN_CLASSES if tokens[index] in candidates), None)
        if token_class:
            should_wrap = token_class is OPERAND_TOKENS and rng.random() < OPERAND_WRAP_PROBABILITY
            templates = [
                f"{rng.choice(FUNCTION_TOKENS)}(%s)",
                f"%s {rng.choice(OPERATOR_TOKENS)} {rng.choice(token_class)}",
                "%s[k]",
                "[%s, a]",
            ]
            tokens[index] = rng.choice(templates) % tokens[index] if should_wrap else rng.choice(token_class)
        elif rng.random() < TOKEN_SPLICE_PROBABILITY:
            tokens[index] = rng.choice(TOKEN_PATTERN.findall(rng.choice(SEED_MODELS)))
    return "".join(tokens)


def mutate_json(document, rng):
    """Delete or replace one value at any depth of `document`, in place, and return `document`."""
    locations = []
    containers = [document]
    for container in containers:  # The list grows during this breadth-first traversal.
        keys = list(container) if isinstance(container, dict) else range(len(container))
        locations += [(container, key) for key in keys]
        containers += [container[key] for key in keys if isinstance(container[key], dict | list)]
    container, key = rng.choice(locations)
    source_container, source_key = rng.choice(locations)
    if rng.random() < JSON_DELETION_PROBABILITY:
        del container[key]
    elif isinstance(container[key], str) and rng.random() < JSON_TEXT_MUTATION_PROBABILITY:
        container[key] = mutate_text(container[key], rng)
    else:
        container[key] = copy.deepcopy(rng.choice([source_container[source_key], rng.choice(JSON_VALUES)]))
    return document


def mutate_saved_file(data, max_size, seed):
    """Mutate the JSON header, the binary payload or the raw bytes of a saved posterior."""
    rng = random.Random(seed)
    header, _, payload = data.partition(b"\n")
    if rng.random() < HEADER_MUTATION_PROBABILITY:
        with contextlib.suppress(ValueError, TypeError, IndexError, RecursionError):
            return (json.dumps(mutate_json(json.loads(header), rng)).encode() + b"\n" + payload)[:max_size]
    if payload and rng.random() < PAYLOAD_MUTATION_PROBABILITY:
        return header + b"\n" + atheris.Mutate(payload, len(payload)).ljust(len(payload), b"\xff")
    return atheris.Mutate(data, max_size)


def parse_model(data):
    return Model.parse(data.decode(errors="replace"))


def query_posterior(posterior):
    posterior["a"].mean()
    posterior["a"].std()


def fit_model(data):
    model = parse_model(data)
    columns = {name: column for name, column in TABLE.items() if name in TOKEN_PATTERN.findall(model.text)}
    query_posterior(model.posterior(columns, time_limit=1))


class Fuzzer:
    """One fuzzing run: its target, its temporary files and the outcomes so far."""

    def __init__(self, target, max_input_count):
        self.target = target
        self.max_input_count = max_input_count
        self.outcome_counts = Counter()
        self.crash_signatures = set()
        self.directory = tempfile.TemporaryDirectory()
        self.saved_path = Path(self.directory.name, "saved")

    def mutate_model(self, data, max_size, seed):
        """Mutate the bytes of a model text, or the tokens of that text or of a seed model."""
        rng = random.Random(seed)
        is_parser = self.target == "parser"
        if rng.random() < (PARSER_BYTE_MUTATION_PROBABILITY if is_parser else FIT_BYTE_MUTATION_PROBABILITY):
            return atheris.Mutate(data, max_size)
        text = rng.choice(SEED_MODELS) if rng.random() < SEED_MODEL_PROBABILITY else data.decode(errors="ignore")
        return mutate_text(text, rng).encode()[:max_size]

    def load_posterior(self, data):
        """Load and query the saved file `data`, adding the checksum line unless the input has one.

        The line is recomputed because `load` rejects a wrong checksum before it reads anything else.
        """
        header_size = data.find(b"\n") + 1
        checksum = hashlib.sha256(data).hexdigest()
        checksum_line = f"posteriori 1 {header_size} {len(data) - header_size} {checksum}\n".encode()
        self.saved_path.write_bytes(data if data.startswith(b"p") else checksum_line + data)
        query_posterior(posteriori.load(self.saved_path))

    def generate_saved_inputs(self):
        """Yield valid saved posteriors without their checksum lines, and then one complete file."""
        Model.parse(SEED_MODELS[1]).posterior(TABLE, by="g").save(self.saved_path)
        yield self.saved_path.read_bytes().partition(b"\n")[2]
        for text in SEED_MODELS[:3] + SEED_MODELS[6:8]:
            for keep_rows in (None, True):
                Model.parse(text).posterior(TABLE).save(self.saved_path, rows=keep_rows)
                yield self.saved_path.read_bytes().partition(b"\n")[2]
        yield self.saved_path.read_bytes()

    def write_corpus(self):
        """Write the initial inputs and return their directory."""
        corpus_directory = Path(self.directory.name, "corpus")
        corpus_directory.mkdir()
        inputs = self.generate_saved_inputs() if self.target == "saved" else map(str.encode, SEED_MODELS)
        for index, data in enumerate(inputs):
            (corpus_directory / str(index)).write_bytes(data)
        return corpus_directory

    def report_crash(self, error, data):
        """Print `error` unless an earlier one had the same type and the same two innermost frames."""
        frames = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)]
        signature = (type(error), *frames[-2:])
        if signature not in self.crash_signatures:
            self.crash_signatures.add(signature)
            print(f"{error!r:.200} at {' '.join(frames[-5:])}\n    {data!r:.1500}", flush=True)

    def run_input(self, data):
        """Run the target on one input under a CPU timeout, and exit the process after the last input."""
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS_PER_INPUT)
        try:
            {"parser": parse_model, "fits": fit_model, "saved": self.load_posterior}[self.target](data)
            self.outcome_counts["accepted"] += 1
        except PosterioriError:
            self.outcome_counts["rejected"] += 1
        except Exception as error:
            signal.setitimer(signal.ITIMER_PROF, 0)
            self.outcome_counts["timeouts" if isinstance(error, InputTimeoutError) else "crashes"] += 1
            self.report_crash(error, data)
        signal.setitimer(signal.ITIMER_PROF, 0)

        input_count = self.outcome_counts.total()
        is_finished = input_count == self.max_input_count
        if is_finished or input_count % (self.max_input_count // PROGRESS_REPORT_COUNT or 1) == 0:
            print(f"{self.target}: {input_count:,} inputs, {dict(self.outcome_counts)}", flush=True)
        if is_finished:
            self.directory.cleanup()
            os._exit(bool(self.crash_signatures))  # libFuzzer never returns control.


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target", choices=["parser", "fits", "saved"])
    parser.add_argument("--inputs", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    fuzzer = Fuzzer(arguments.target, arguments.inputs)
    corpus_directory = fuzzer.write_corpus()
    warnings.simplefilter("error", RuntimeWarning)
    signal.signal(signal.SIGPROF, raise_timeout)
    resource.setrlimit(resource.RLIMIT_AS, (MAX_ADDRESS_SPACE_BYTES, MAX_ADDRESS_SPACE_BYTES))
    is_saved = arguments.target == "saved"
    flags = [
        f"-seed={arguments.seed}",
        f"-max_len={MAX_SAVED_FILE_BYTES if is_saved else MAX_MODEL_BYTES}",
        "-verbosity=0",
        f"-artifact_prefix={fuzzer.directory.name}/",
    ]
    mutator = mutate_saved_file if is_saved else fuzzer.mutate_model
    atheris.Setup([sys.argv[0], str(corpus_directory), *flags], fuzzer.run_input, custom_mutator=mutator)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
