"""The examples in public docstrings run, each in an empty folder, with `np` and `sw` at hand."""

import doctest

import numpy as np
import pytest

import shardwise as sw


@pytest.mark.parametrize("name", sw.__all__)
def test_the_examples_of_a_public_name_run(name, tmp_path_factory, monkeypatch):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for docstring in doctest.DocTestFinder().find(getattr(sw, name), globs={"np": np, "sw": sw}):
        monkeypatch.chdir(tmp_path_factory.mktemp("example"))
        runner.run(docstring)
    assert runner.failures == 0
