"""What Chromium draws."""

import numpy as np
import pytest
import zarr
from scipy import ndimage
from support.browser import PROGRAM, chromium
from support.ome import write_image, write_label

import shardwise as sw

pytestmark = pytest.mark.skipif(not PROGRAM, reason="chromium is not on the PATH")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


def drawn(browser, source):
    with sw.serve(source) as server:
        browser.requested.clear()
        pixels = browser.show(server.viewer_url)
    top = server.url.rpartition("/")[0]
    assert all(url.startswith((top, "data:")) or "favicon" in url for url in browser.requested)
    return pixels


def patch(pixels, color):
    """The top, left, height and width of the largest area of a colour."""
    areas, count = ndimage.label((abs(pixels.astype(int) - color) <= 3).all(axis=-1))
    assert count, f"nothing has the colour {color}"
    rows, columns = ndimage.find_objects(areas)[np.bincount(areas.ravel())[1:].argmax()]
    return np.array(
        [rows.start, columns.start, rows.stop - rows.start, columns.stop - columns.start]
    )


def omero(*channels):
    window = {"min": 0, "max": 9999, "start": 1000, "end": 3000}
    return {"channels": [{"label": name, "color": rgb, "window": window} for name, rgb in channels]}


def test_an_image_has_its_scale_colours_windows_and_labels(browser, path, tmp_path):
    values, labels = np.zeros((2, 3, 40, 160), "u2"), np.zeros((40, 160), "i8")
    values[0, 1, :20, :40], values[1, 1, 20:, 40:80], labels[:20, 120:] = 2000, 3000, 7
    name = "<img src=x onerror='window.ran=1'>"
    write_image(path, values, "czyx", omero=omero((name, "FF0000"), ("GFP", "00FF00")))
    colors = {"colors": [{"label-value": 7, "rgba": [0, 0, 255, 255]}]}
    write_label(path, "cells", labels, "yx").attrs["image-label"] = colors
    scale = {"z": 5, "y": 2, "x": "1000 nm"}
    image = sw.convert(sw.open_source(path, scale=scale), tmp_path / "v3", levels=2, fsync=False)
    pixels = drawn(browser, image)
    top, left, side, _ = red = patch(pixels, (128, 0, 0))
    assert side > 200
    assert red == pytest.approx([top, left, side, side], abs=3)
    assert patch(pixels, (0, 255, 0)) == pytest.approx([top + side, left + side, side, side], abs=3)
    assert patch(pixels, (0, 0, 102)) == pytest.approx([top, left + 3 * side, side, side], abs=5)
    assert browser.evaluate("viewer.state.toJSON().dimensions.x") == [pytest.approx(1e-6), "m"]
    assert name in browser.evaluate("document.body.innerText")
    assert not browser.evaluate("window.ran")


def test_a_plate_has_its_wells_in_their_places(browser, path):
    wells = {"A/1": 2000, "B/2": 3000}
    plate = {"wells": [{"path": well} for well in wells]}
    plate |= {
        key: [{"name": n} for n in names] for key, names in [("rows", "AB"), ("columns", "12")]
    }
    zarr.create_group(path, zarr_format=2, attributes={"plate": plate})
    for well, value in wells.items():
        zarr.open_group(path, mode="a").create_group(well).attrs["well"] = {
            "images": [{"path": "0"}]
        }
        field = np.full((1, 32, 32), value, "u2")
        write_image(path / well / "0", field, "cyx", omero=omero(("DAPI", "FF00FF")))
    pixels = drawn(browser, path)
    top, left, side, _ = patch(pixels, (128, 0, 128))
    assert side > 200
    assert patch(pixels, (255, 0, 255)) == pytest.approx(
        [top + side, left + side, side, side], abs=3
    )


def test_a_bare_array_of_a_type_that_neuroglancer_lacks(browser, path):
    values = np.tile(np.repeat([-2e6, -1.25e6, np.nan, 1e6], 10), (2, 10, 1))
    sw.create_array(path, data=values, dimension_names=("time", "höhe", "2 x"))
    sw.pack(path, f"{path}.zip")
    pixels = drawn(browser, f"{path}.zip")
    top, left, side, _ = patch(pixels, (64, 64, 64))
    assert side > 200
    assert patch(pixels, (255, 255, 255)) == pytest.approx(
        [top, left + 2 * side, side, side], abs=3
    )
