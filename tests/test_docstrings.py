"""Every public call explains its parameters, and has examples that run in an empty folder."""

import doctest
import inspect
import re

import numpy as np
import pytest

import shardwise as sw
from shardwise.integrations.xarray.accessor import Accessor
from shardwise.stats.query.stats import Stats

PUBLIC = {name: getattr(sw, name) for name in sw.__all__} | {"Stats": Stats, "Accessor": Accessor}
# Users get these from other calls, or only name them.
NOT_CALLED = (sw.Array, sw.Group, Stats, Accessor, sw.ShardwiseError, sw.CodecPipeline)


@pytest.mark.parametrize("name", PUBLIC)
def test_the_examples_of_a_public_name_run(name, tmp_path_factory, monkeypatch):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for docstring in doctest.DocTestFinder().find(PUBLIC[name], globs={"np": np, "sw": sw}):
        monkeypatch.chdir(tmp_path_factory.mktemp("example"))
        runner.run(docstring)
    assert runner.failures == 0


def calls():
    for name, value in PUBLIC.items():
        yield pytest.param(value, id=name)
        if inspect.isclass(value) and value is not sw.CodecPipeline:
            for method, function in vars(value).items():
                if inspect.isfunction(function) and not method.startswith("_"):
                    yield pytest.param(function, id=f"{name}.{method}")


@pytest.mark.parametrize("call", list(calls()))
def test_a_public_call_explains_each_parameter_and_has_an_example(call):
    text = inspect.getdoc(call)
    assert ">>>" in text
    if not (inspect.isclass(call) and issubclass(call, NOT_CALLED)):
        explained = re.findall(r"^    \**(\w+):", text.partition("Args:")[2], re.MULTILINE)
        assert explained == [name for name in inspect.signature(call).parameters if name != "self"]


@pytest.mark.parametrize("call", list(calls()))
def test_help_shows_types_by_their_short_names(call):
    """Its module needs `from __future__ import annotations`, or each alias is spelled out."""
    if call is not sw.CodecPipeline and not (inspect.isclass(call) and issubclass(call, Exception)):
        assert not re.search(r"collections\.abc|numpy\._|Union\[", str(inspect.signature(call)))
