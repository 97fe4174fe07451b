"""Fixtures that run the command line in the test process."""

import io
import json
import sys
from typing import NamedTuple

import pytest

from posteriori.cli import main


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


class ChunkedPipe(io.RawIOBase):
    """A stream that returns one chunk of bytes per read, as a pipe with a slow writer does."""

    def __init__(self, chunks):
        self._chunks = iter(chunks)

    def readable(self):
        return True

    def readinto(self, buffer):
        chunk = next(self._chunks, b"")
        buffer[: len(chunk)] = chunk
        return len(chunk)


@pytest.fixture
def run_cli(capsys, monkeypatch):
    """Return a function that runs a command. Its `stdin` is a string, or a list of chunks that arrive one by one."""

    def run_command(*arguments, stdin=""):
        if isinstance(stdin, str):
            stream = io.BytesIO(stdin.encode())
        else:
            stream = io.BufferedReader(ChunkedPipe(map(str.encode, stdin)))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(stream))
        exit_code = main(list(map(str, arguments)))
        return CommandResult(exit_code, *capsys.readouterr())

    return run_command


@pytest.fixture
def run_cli_json(run_cli):
    """Return a function that runs a command, asserts success, and parses its output as JSON without NaN or Infinity."""

    def run_command(*arguments, **options):
        result = run_cli(*arguments, "--format", "json", **options)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout, parse_constant=pytest.fail)

    return run_command
