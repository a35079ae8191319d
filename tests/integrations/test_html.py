from xml.etree import ElementTree

import pytest

import shardwise as sw

MARKUP = '</td><script>alert("x")</script>&'


def parsed(node):
    page = ElementTree.fromstring(node._repr_html_())
    assert page.find(".//script") is None
    return page


def test_it_draws_shards_and_chunks(path):
    array = sw.create_array(path, shape=(3, 90, 120), dtype="u2", chunks=(1, 10, 10), shards=30)
    page = parsed(array)
    lines = [(p.get("d").count("H"), p.get("d").count("V")) for p in page.iter("path")]
    assert lines == [(2, 3), (2, 2)]
    assert "324 of (1, 10, 10), 200 bytes each" in page.itertext()


def test_stored_text_stays_text(tmp_path):
    group = sw.create_group(tmp_path / "<script>", attributes={MARKUP: 1})
    array = group.create_array(
        "<script>&",
        shape=(2,),
        dtype=str,
        fill_value=MARKUP,
        dimension_names=["<script>"],
        attributes={MARKUP: [MARKUP], "broken": "\ud800"},
    )
    assert {MARKUP, "<script>&"} <= set(parsed(group).itertext())
    assert list(parsed(array).itertext()).count(MARKUP) == 2


@pytest.mark.parametrize("shape", [(), (0, 4), (5,), (10**6, 10**6)])
def test_any_array_gives_a_small_page(path, shape):
    attributes = {"long": "x" * 10**6} | dict.fromkeys(map(str, range(5000)), 1)
    array = sw.create_array(
        path, shape=shape, dtype="f4", chunks=2, shards=None, attributes=attributes
    )
    assert "and 4,951 more" in parsed(array).itertext()
    assert len(array._repr_html_()) < 20_000
