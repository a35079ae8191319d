"""Folders as a Yokogawa CellVoyager writes them."""

import itertools
import os

import numpy as np
import tifffile

NAMESPACE = 'xmlns:bts="http://www.yokogawa.co.jp/BTS/BTSSchema/1.0"'
PIXEL = 0.5


def plane_name(well, field, z, c, t=1):
    return f"run_{well}_T{t:04}F{field:03}L01A01Z{z:02}C{c:02}.tif"


def grid(rows, columns, shape, pixel=PIXEL):
    """The stage's X and Y for fields that tile a grid, row by row from the top left."""
    return [
        (-100 + column * shape[1] * pixel, 200 - row * shape[0] * pixel)
        for row in range(rows)
        for column in range(columns)
    ]


def write_records(folder, wells, stage, channels, planes, times=1, pixel=PIXEL):
    """Write the two XML files, and return each plane's name by (well, field, t, c, z) from 0."""
    folder.mkdir(exist_ok=True)
    names, records = {}, []
    counts = (len(stage), times, channels, planes)
    for well, (f, t, c, z) in itertools.product(wells, np.ndindex(counts)):
        names[well, f, t, c, z] = name = plane_name(well, f + 1, z + 1, c + 1, t + 1)
        records.append(
            f'<bts:MeasurementRecord bts:Type="IMG" bts:Time="2024-01-01T10:{5 * t:02}:00.5+02:00" '
            f'bts:Column="{int(well[1:])}" bts:Row="{ord(well[0]) - 64}" bts:TimePoint="{t + 1}" '
            f'bts:FieldIndex="{f + 1}" bts:ZIndex="{z + 1}" bts:TimelineIndex="1" '
            f'bts:ActionIndex="1" bts:Action="3D" bts:X="{stage[f][0]:.1f}" '
            f'bts:Y="{stage[f][1]:.1f}" bts:Z="{2 * z - 3:.1f}" bts:Ch="{c + 1}">{name}'
            "</bts:MeasurementRecord>\n"
        )
    head = '<?xml version="1.0" encoding="utf-8"?>\n'
    data = f"{head}<bts:MeasurementData {NAMESPACE}>\n{''.join(records)}</bts:MeasurementData>"
    (folder / "MeasurementData.mlf").write_text(data)
    sizes = f'bts:HorizontalPixelDimension="{pixel}" bts:VerticalPixelDimension="{pixel}"'
    listed = (f'<bts:MeasurementChannel bts:Ch="{c + 1}" {sizes}/>' for c in range(channels))
    (folder / "MeasurementDetail.mrf").write_text(
        f'{head}<bts:MeasurementDetail bts:MeasurementSettingFileName="run.mes" {NAMESPACE}>'
        f'<bts:MeasurementSamplePlate bts:Name="my plate"/>{"".join(listed)}'
        "</bts:MeasurementDetail>",
        "utf-8-sig",
    )
    return names


def write_plate(folder, wells, stage, shape, channels=2, planes=3, times=1):
    """Return the pixels of each well, with the axes field, t, c, z, y, x."""
    rng, counts = np.random.default_rng(0), (len(stage), times, channels, planes)
    pixels = {well: rng.integers(100, 4000, (*counts, *shape), "uint16") for well in wells}
    names = write_records(folder, wells, stage, channels, planes, times)
    for (well, *index), name in names.items():
        tifffile.imwrite(folder / name, pixels[well][*index])
    return pixels


def link_planes(folder, names, shape):
    """Make a plate of any size from little disk: its planes are links to a few files."""
    for number, name in enumerate(names):
        if number % 50_000 == 0:
            tifffile.imwrite(original := folder / name, np.full(shape, 7, "uint16"))
        else:
            os.link(original, folder / name)


def tiled(fields, columns):
    """Fields, along the first axis, side by side."""
    return np.block([list(fields[at : at + columns]) for at in range(0, len(fields), columns)])
