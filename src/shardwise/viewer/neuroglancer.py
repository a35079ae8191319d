"""The web page that ships in the `neuroglancer` package, and the state that it opens with."""

import importlib.util
from collections.abc import Callable
from pathlib import Path

import numpy as np

from shardwise.format.documents import Document
from shardwise.viewer.layers import Layer

# The page expects its own Python server to send a state and then events. Here the state is in the
# fragment, where a bookmark keeps it, and the page is told that a silent stream of events is open.
_START = b"""<head><script>
if (!location.hash) history.replaceState(null, "", "#!" + new URL("state.json", location));
window.EventSource = class { constructor() { setTimeout(() => this.onopen()); } close() {} };
</script>"""

_SHADER = """#uicontrol invlerp contrast
#uicontrol vec3 color color
void main() {
  float value = contrast();
  emitRGB(isnan(value) ? vec3(0.0) : color * value);
}
"""
_WINDOW = np.array([1100, 650])  # The pixels that even a small screen has for the image.
_MOST_CELLS_PER_PIXEL = 4  # Of the coarsest level, so that a huge array is not loaded whole.


def client_files() -> dict[str, Callable[[], bytes]]:
    """By name. The package is not imported, which would be slow."""
    if not (spec := importlib.util.find_spec("neuroglancer")) or not spec.origin:
        raise ModuleNotFoundError(name="neuroglancer")
    folder = Path(spec.origin).parent / "static/client"
    page = (folder / "index.html").read_bytes().replace(b"<head>", _START, 1)
    return {file.name: file.read_bytes for file in folder.iterdir()} | {"index.html": lambda: page}


def viewer_state(layers: list[Layer], url: str, title: str) -> Document:
    """The whole of the first layer is in view, in its middle plane and at its first time."""
    image, shape = layers[0].image, layers[0].levels[0].shape
    first, units = image.levels[0], [axis.get("unit", "")[:1] for axis in image.axes]
    backwards = list(reversed(range(len(shape))))
    drawn = backwards[:2] + [n for n in backwards[2:3] if units[n] == units[-1]]
    is_centred = [n in drawn and image.names[n] not in ("t", "time") for n in range(len(shape))]
    cell = [length // 2 * centred for length, centred in zip(shape, is_centred, strict=True)]
    fitting = (np.multiply(shape, first.scale)[backwards[:2]] / _WINDOW).max()
    pixel = min(fitting, _MOST_CELLS_PER_PIXEL * max(image.levels[-1].scale[-2:]))
    return {
        "title": title,
        "dimensions": {image.names[n]: [first.scale[n], units[n]] for n in backwards},
        "displayDimensions": [image.names[n] for n in drawn],
        "position": [first.translation[n] / first.scale[n] + cell[n] for n in backwards],
        "crossSectionScale": pixel / min(first.scale[n] for n in drawn),
        "crossSectionBackgroundColor": "#000000",
        "showAxisLines": False,
        "showDefaultAnnotations": False,
        "layout": "xy",
        "layers": [
            {"name": layer.display.name, "source": f"{url}/{number}/|zarr2:"}
            | (_labels(layer) if layer.is_label else _channel(layer))
            for number, layer in enumerate(layers)
        ],
    }


def _channel(layer: Layer) -> Document:
    display, dtype = layer.display, layer.levels[0].dtype
    controls: Document = {"color": display.color}
    if display.window:  # A value that the type cannot hold would be refused.
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        low, high = np.clip(display.window, float(limits.min), float(limits.max)).tolist()
        ends = [low, high] if dtype.kind == "f" else [np.floor(low), np.ceil(high)]
        controls["contrast"] = {"range": ends}
    return {
        "type": "image",
        "visible": display.visible,
        "opacity": 1,
        "blend": "additive",
        "shader": _SHADER,
        "shaderControls": controls,
    }


def _labels(layer: Layer) -> Document:
    span = 1 << 8 * layer.levels[0].dtype.itemsize  # Labels are drawn without their sign.
    colors = {
        str(label % span): f"#{bytes(round(255 * part) for part in rgba[:3]).hex()}"
        for label, rgba in layer.colors.items()
        if -span // 2 <= label < span
    }
    return {"type": "segmentation", "selectedAlpha": 0.4, "segmentColors": colors}
