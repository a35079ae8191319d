"""docs/api.md pins every public name, signature and flag. What is there may grow, never change."""

import inspect
import re

import numpy as np
import typer.main
from support.pages import ROOT

import shardwise as sw
from shardwise.cli import build_app

REFERENCE = (ROOT / "docs/api.md").read_text()
SHORT_FORMS = {
    "JOB": "memory='1GB', scheduler=None, resume=False, overwrite=False, progress=None",
    "WRITING": "storage_options=None, fsync=True, locking=True",
    "LAYOUT": "chunks='auto', shards='auto', compressors='auto'",
    "QUERY": "sel=..., axis=None, *, weighted=False, bins=None, regions=None, groupby=None",
    "...": "Ellipsis",
}
# Users get these from other calls, or never call them.
NOT_CALLED = {"Array", "Group", "CodecPipeline", "ShardwiseError", "CorruptDataError"}


def described(name, value):
    if not inspect.isroutine(value) and (not inspect.isclass(value) or name in NOT_CALLED):
        return name
    parameters = inspect.signature(value).parameters.values()
    return name + str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def documented(owner):
    found = set()
    for text in re.findall(rf"`{owner}\.([^`]+)`", REFERENCE):
        for short, long in SHORT_FORMS.items():
            text = text.replace(short, long)
        found.add(text.replace('"', "'"))
    return found


def test_the_package():
    assert {described(name, getattr(sw, name)) for name in sw.__all__} == documented("sw")


def test_the_objects_that_users_hold(path):
    group = sw.create_group(path)
    array = group.create_array("a", data=np.ones((4, 4)))
    stats, tiling = sw.build_stats(array, over=[(0,)]), sw.Tiling(array, 2)
    stream = sw.ImageStream(path / "run", shape={"t": None, "y": 2, "x": 2}, dtype="u1")
    with stream, sw.TileWriter(array) as writer, sw.serve(array) as server:
        objects = {
            "stream": stream,
            "server": server,
            "array": array,
            "cost": array.explain(),
            "group": group,
            "tiling": tiling,
            "tile": tiling[0],
            "writer": writer,
            "loader": sw.CropLoader(array, 2, batch_size=1),
            "plan": sw.plan_layout((4, 4), "u1"),
            "report": sw.verify(array),
            "stats": stats,
            "route": stats.explain(),
            "update": stats.update(),
        }
    for owner, value in objects.items():
        names = {*vars(type(value)), *getattr(value, "__dict__", ())}
        public = {described(n, getattr(value, n)) for n in names if not n.startswith("_")}
        assert public == documented(owner), owner


def test_the_commands():
    def flags(command, name):
        for word, member in getattr(command, "commands", {}).items():
            yield from flags(member, f"{name} {word}")
        if not hasattr(command, "commands"):
            words = (word for p in command.params for word in (*p.opts, *p.secondary_opts))
            yield name, {word for word in words if word.startswith("-")}

    rows = re.findall(r"^\| `(shardwise[a-z ]*[a-z])[^|]*\|[^|]*\|(.*)\|", REFERENCE, re.MULTILINE)
    listed = {name: set(re.findall(r"`(-[a-z0-9-]+)`", text)) for name, text in rows}
    assert dict(flags(typer.main.get_command(build_app()), "shardwise")) == listed
