"""Run the `shardwise` command within the test's process."""

import io
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import pytest

from shardwise.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def shardwise(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ended:
        main([str(argument) for argument in arguments])
    return Outcome(ended.value.code or 0, out.getvalue(), err.getvalue())
