"""Yokogawa folders, and planes that a pattern places."""

import itertools
import os
import re
import shutil
import time

import numpy as np
import pytest
import tifffile
from distributed import Client, LocalCluster
from numpy.testing import assert_array_equal
from support.commands import shardwise
from support.ome import axes, counting, transforms, valid
from support.plates import grid, link_planes, plane_name, tiled, write_plate, write_records

import shardwise as sw
from shardwise.sources import open_dataset
from shardwise.sources.planes import assemble
from shardwise.sources.planes.file_grid import FileGrid

SHAPE = (12, 20)
PATTERN = "*_{well}_T{t}F{field}L*Z{z}C{c}.tif"
pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:Object at", "ignore:.version. field not specified"
)


@pytest.fixture
def raw(tmp_path):
    return tmp_path / "raw [1]"


@pytest.fixture
def pixels(raw):
    return write_plate(raw, ["B03", "C10"], grid(2, 2, SHAPE), SHAPE)


def labels(image):
    return [channel["label"] for channel in image.attrs["ome"]["omero"]["channels"]]


def edit(path, old, new):
    path.write_text(re.sub(old, new, path.read_text()))


def test_fields_on_a_grid_become_one_image_for_each_well(raw, pixels, out):
    tifffile.imwrite(raw / "SC_shading_CH01.tif", counting((3, 3)))
    sw.convert(raw, out, levels=2)
    plate = valid(out)
    assert [well["path"] for well in plate.attrs["ome"]["plate"]["wells"]] == ["B/03", "C/10"]
    for well, values in pixels.items():
        image = plate[f"{well[0]}/{well[1:]}/0"]
        assert_array_equal(image["0"][...], tiled(values[:, 0], 2), strict=True)
    assert axes(image) == [("c", None), *((name, "micrometer") for name in "zyx")]
    assert transforms(image)[0] == ("0", [1, 2, 0.5, 0.5])
    assert labels(image) == ["A01_C01", "A01_C02"]
    assert image.attrs["ome"]["omero"] == plate["B/03/0"].attrs["ome"]["omero"]
    assert 3500 < image.attrs["ome"]["omero"]["channels"][0]["window"]["end"] < 4000
    table = image["tables/FOV_ROI_table/table"].attrs
    assert table["FieldIndex"] == ["FOV_1", "FOV_2", "FOV_3", "FOV_4"]
    assert (table["x_micrometer"], table["y_micrometer"]) == ([0, 10, 0, 10], [0, 0, 6, 6])
    assert [table[f"len_{axis}_micrometer"][0] for axis in "zyx"] == [6, 6, 10]
    assert table["y_micrometer_original"] == [-200, -200, -194, -194]
    assert {"MeasurementData.mlf", "SC_shading_CH01.tif"} <= set(os.listdir(out))
    assert sw.verify(out, against=raw).ok
    tifffile.imwrite(raw / plane_name("C10", 4, 3, 2), counting(SHAPE))
    assert not sw.verify(out, against=raw).ok


@pytest.mark.parametrize("step", [9.5, 10.5, 0, 30])
def test_other_fields_are_an_image_each_with_their_position(raw, out, step):
    (values,) = write_plate(raw, ["B03"], [(5, 7), (5 + step, 7)], SHAPE, times=2).values()
    sw.convert(raw / "MeasurementData.mlf", out)
    well = valid(out)["B/03"]
    for field in range(2):
        assert_array_equal(well[f"{field}/0"][...], values[field])
        place = [0, 0, -3, -7, 5 + step * field]
        assert transforms(well[str(field)]) == [("0", [300, 1, 2, 0.5, 0.5], place)]


def test_a_grid_with_an_empty_corner_says_so(raw, out):
    (values,) = write_plate(raw, ["B03"], grid(2, 2, SHAPE)[1:], SHAPE).values()
    with pytest.warns(UserWarning, match="1 of the places in the grid of well B/03"):
        plate = sw.convert(raw, out)
    assert_array_equal(plate["B/03/0/0"][...], tiled([0 * values[0, 0], *values[:, 0]], 2))


@pytest.mark.parametrize(
    ("name", "shapes"),
    [("2x2_well", [(3, 10, 4320, 5120)]), ("overlapping", [(1, 2, 2160, 2560)] * 2)],
)
def test_the_records_of_a_real_microscope(test_data, raw, name, shapes):
    shutil.copytree(test_data / "data/sources/yokogawa" / name, raw, copy_function=shutil.copyfile)
    raw.chmod(0o755)
    with pytest.raises(sw.ShardwiseError, match=r"is missing .*Z01C01\.tif and \d+ more"):
        sw.open_source(raw)
    names = re.findall(r">([^<>]+\.tif)<", (raw / "MeasurementData.mlf").read_text())
    link_planes(raw, names, (2160, 2560))
    assert [node.cells.shape for node in open_dataset(raw).arrays.values()] == shapes
    assert "z 1 μm, y 0.1625 μm, x 0.1625 μm" in repr(sw.open_source(raw))


def test_the_settings_name_and_colour_the_channels_unless_the_user_does(raw, pixels, out):
    (raw / "run.mes").write_text(
        '<S xmlns:bts="b"><bts:Channel bts:Ch="1" bts:Target="DAPI" bts:Color="#FF002FFF"/>'
        '<bts:Channel bts:Ch="2" bts:Target="Lamin"/></S>'
    )
    image = sw.convert(raw, out)["B/03/0"]
    assert labels(image) == ["DAPI", "Lamin"]
    first = image.attrs["ome"]["omero"]["channels"][0]
    assert (first["color"], first["wavelength_id"]) == ("002FFF", "A01_C01")
    source = sw.open_source(raw, channels=["a", "b"], scale={"z": "500 nm"})
    image = sw.convert(source, out, overwrite=True)["B/03/0"]
    assert (labels(image), transforms(image)) == (["a", "b"], [("0", [1, 0.5, 0.5, 0.5])])


def test_a_listed_plane_that_is_gone_is_an_error(raw, pixels, out):
    (raw / (name := plane_name("C10", 2, 2, 1))).unlink()
    with pytest.raises(sw.ShardwiseError, match=f"is missing {name}"):
        sw.convert(raw, out)
    assert not out.exists()


def test_a_plane_that_was_never_acquired_is_zeros_with_a_warning(raw, pixels, out):
    name = plane_name("C10", 2, 2, 1)
    edit(raw / "MeasurementData.mlf", f'Type="IMG"([^>]*>){name}', r'Type="ERR"\1AF Error')
    with pytest.warns(UserWarning, match="AF Error|does not list|acquired") as said:
        plate = sw.convert(raw, out)
    assert len(said) == 3
    assert "well C/10, field 2, time 1, channel 1, plane 2" in str(said[-1].message)
    pixels["C10"][1, 0, 0, 1] = 0
    assert_array_equal(plate["C/10/0/0"][...], tiled(pixels["C10"][:, 0], 2))


@pytest.mark.parametrize(("axis", "lost"), [("T", 1), ("T", 2), ("Z", 1), ("Z", 2)])
def test_a_step_that_a_whole_well_lacks_does_not_shift_the_later_ones(raw, out, axis, lost):
    pixels = write_plate(raw, ["B03", "C10"], [(0, 0)], SHAPE, times=3)["C10"][0]
    for path in raw.glob(f"*_C10_*{axis}{lost:0{4 if axis == 'T' else 2}}*"):
        edit(raw / "MeasurementData.mlf", f".*{path.name}.*", "")
        path.unlink()
    with pytest.warns(UserWarning, match="Nothing was acquired for well C/10"):
        sw.convert(raw, out)
    np.moveaxis(pixels, "TCZ".index(axis), 0)[lost - 1] = 0
    assert_array_equal(valid(out)["C/10/0/0"][...], pixels, strict=True)


def test_uneven_time_points_get_their_median_step_and_a_warning(raw, out):
    write_plate(raw, ["B03"], [(0, 0)], SHAPE, times=4)
    edit(raw / "MeasurementData.mlf", "T10:15", "T11:15")
    with pytest.warns(UserWarning, match="from 300 to 3900 s apart"):
        sw.convert(raw, out)
    assert transforms(valid(out)["B/03/0"])[0] == ("0", [300, 1, 2, 0.5, 0.5])


def test_a_field_at_several_places_gets_a_warning(raw):
    write_plate(raw, ["B03"], [(0, 0)], SHAPE)
    edit(raw / "MeasurementData.mlf", r'X="0.0"(.*Ch="2")', r'X="500"\1')
    with pytest.warns(UserWarning, match=r"C01\.tif and .*C02\.tif lie 500 µm apart"):
        sw.open_source(raw)


def test_a_copy_of_some_wells_converts_with_a_warning(raw, pixels, out):
    for path in raw.glob("*_B03_*"):
        path.unlink()
    with pytest.warns(UserWarning, match="no file of the wells B/03"):
        assert list(sw.convert(raw, out)) == ["C"]


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("Data.mlf", r"\?>", '?><!DOCTYPE a [<!ENTITY b "c">]>', "entities are not expanded"),
        ("Detail.mrf", r"\?>", '?><!DOCTYPE a [<!ENTITY b "c">]>', "entities are not expanded"),
        ("Data.mlf", "</bts:MeasurementData>", "", "mlf is damaged or cut short"),
        ("Data.mlf", 'Row="2"', 'Row="B"', "cannot use the record of run_B03"),
        ("Data.mlf", 'ZIndex="2"', 'ZIndex="1"', "get the same place"),
        ("Data.mlf", 'ZIndex="2"', 'ZIndex="2000000000"', "ZIndex runs from 1 to 2000000000"),
        ("Data.mlf", ">run_B03_T0001F001", ">../run_B03_T0001F001", r"is missing \.\./run"),
        ("Detail.mrf", '(Ch="2" [^=]*=)"0.5"', r'\1"0.25"', "pixel sizes"),
    ],
)
def test_bad_records_are_named(raw, pixels, file, old, new, message):
    edit(raw / f"Measurement{file}", old, new)
    with pytest.raises(sw.ShardwiseError, match=message):
        sw.open_source(raw)


@pytest.mark.parametrize("odd", [(12, 21), (20, 12), None])
def test_a_plane_of_another_shape_or_cut_short_is_named(raw, pixels, out, monkeypatch, odd):
    monkeypatch.setattr(assemble, "_CHECKED_FILES", 2)
    path = raw / plane_name("C10", 3, 1, 2)
    tifffile.imwrite(path, counting(odd)) if odd else os.truncate(path, 400)
    with pytest.raises(sw.ShardwiseError, match=path.name):
        sw.convert(raw, out)
    assert odd == (20, 12) or not out.exists()  # That one has the size of the others.


def test_planes_that_differ_only_in_pixels_and_notes_are_not_parsed(raw, out, monkeypatch):
    raw.mkdir()
    values, parsed, parse = counting((6, *SHAPE)), [], tifffile.TiffFile.__init__
    odd = {3: {"byteorder": ">"}, 4: {"compression": "zlib"}}
    for z, plane in enumerate(values):
        notes = {"description": f"plane {z}", "datetime": f"2024:01:01 10:00:0{z}"}
        tifffile.imwrite(raw / f"z{z}.tif", plane, metadata=None, **notes, **odd.get(z, {}))

    def watched(file, path, **options):
        parsed.append(os.path.basename(path))
        parse(file, path, **options)

    monkeypatch.setattr(tifffile.TiffFile, "__init__", watched)
    for pattern in (None, "z{z}.tif"):
        image = sw.convert(sw.open_source(raw, pattern=pattern), out, overwrite=True)
        assert_array_equal(image["0"][...], values)
    assert set(parsed) == {"z0.tif", "z3.tif", "z4.tif"}


def test_a_plate_resumes_unless_a_plane_has_changed(raw, pixels, out, monkeypatch):
    read, wells = FileGrid.__getitem__, []

    def failing(self, box):
        if "C10" in self.paths.flat[0]:
            raise OSError("the disk is gone")
        return read(self, box)

    def watched(self, box):
        wells.append(self.paths.flat[0])
        return read(self, box)

    source = sw.open_source(raw)
    monkeypatch.setattr(FileGrid, "__getitem__", failing)
    with pytest.raises(OSError, match="disk is gone"):
        sw.convert(source, out)
    monkeypatch.setattr(FileGrid, "__getitem__", watched)
    plane = raw / plane_name("B03", 1, 1, 1)
    before = plane.stat()
    os.utime(plane, (1, 1))
    with pytest.raises(sw.ShardwiseError, match="source"):
        sw.convert(source, out, resume=True)
    os.utime(plane, ns=(before.st_atime_ns, before.st_mtime_ns))
    sw.convert(source, out, resume=True)
    assert any("C10" in path for path in wells)
    assert sw.verify(out, against=raw).ok


def test_a_plate_converts_on_a_cluster(raw, pixels, out):
    local = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, **local) as cluster, Client(cluster) as client:
        plate = sw.convert(raw, out, levels=2, scheduler=client)
    assert_array_equal(plate["C/10/0/0"][...], tiled(pixels["C10"][:, 0], 2))


def test_a_large_plate_plans_into_few_files(raw, out, sized):
    count, shape = sized(1, 23), (2160, 2560)
    wells = [f"{row}{column:02}" for row in "BCD" for column in range(2, 10)][:count]
    names = write_records(raw, wells, grid(9, 8, shape, 0.1625), 3, 19, pixel=0.1625)
    link_planes(raw, names.values(), shape)
    start = time.process_time()
    code, text, _ = shardwise("convert", raw, out, "--levels", 5, "--coarsen", 3, "--dry-run")
    print(f"{len(names):,} planes in {time.process_time() - start:.1f} s of CPU:\n{text}")
    assert code == 0
    assert "(3, 19, 19440, 20480) uint16" in text
    assert int(re.search(r"At most ([\d,]+) files", text)[1].replace(",", "")) < 3000 * count / 23


def write_named(folder, names, shape=(4, 5)):
    values = np.random.default_rng(0).integers(1, 999, (len(names), *shape), "uint16")
    for name, plane in zip(names, values, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(folder / name, plane, photometric="minisblack")
    return values


def test_a_pattern_makes_a_plate_with_an_image_for_each_field(raw, pixels, out):
    for path in raw.glob("Measurement*"):
        path.unlink()
    flags = ["--pattern", PATTERN, "--scale", "z=2, y=170nm, x=170 nm", "--channels", "DAPI, GFP"]
    assert shardwise("convert", raw, out, *flags).code == 0
    image = valid(out)["C/10/3"]
    assert_array_equal(image["0"][...], pixels["C10"][3, 0])
    assert (labels(image), transforms(image)) == (["DAPI", "GFP"], [("0", [1, 2, 0.17, 0.17])])
    assert shardwise("verify", out, "--against", raw, *flags).code == 0
    assert "2 wells: B/03, C/10" in shardwise("plan", raw, *flags).out


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ("my_scan_t{t}_{c}_z{z:03}.tif", "*_t{t}_{c}_z{z}.tif"),
        ("T{t}/{c}/scan{z}.TIF", "t{T}/{c}/*{z}.tif"),
        ("{c}{t} (1) [{z}].tiff", "{c}{t:03d} (?) [{z}].tif*"),
    ],
)
@pytest.mark.parametrize("given", ["folder", "glob", "list"])
def test_a_pattern_makes_an_image(raw, out, form, pattern, given):
    places = itertools.product([9, 10], ["DAPI", "gfp"], range(9, 12))
    names = [form.format(t=t, c=c, z=z) for t, c, z in places]
    values = write_named(raw, names)
    source = {"folder": raw, "glob": f"{raw}/**/*.tif*", "list": [raw / n for n in names[::-1]]}
    sw.convert(sw.open_source(source[given], pattern=pattern), out)
    assert_array_equal(valid(out)["0"][...], values.reshape(2, 2, 3, 4, 5))
    assert labels(valid(out)) == ["DAPI", "gfp"]


def test_channel_names_that_the_files_have_too_give_their_order(raw, out):
    values = write_named(raw, ["DAPI.tif", "GFP.tif"])
    image = sw.convert(sw.open_source(raw, pattern="{c}.tif", channels=["GFP", "DAPI"]), out)
    assert_array_equal(image["0"][...], values[::-1])


def test_rows_by_number_and_files_that_are_stacks(raw, out):
    values = write_named(raw, [f"r{r}c2-ch{c}.tif" for r in (2, 27) for c in (1, 2)], (3, 4, 5))
    sw.convert(sw.open_source(raw, pattern="r{row}c{column}-ch{c}.tif", axes="tyx"), out)
    assert_array_equal(valid(out)["AA/02/0/0"][...], values[2:].swapaxes(0, 1))


def test_fields_whose_files_state_positions_on_a_grid_are_joined(raw, out):
    raw.mkdir()
    values = counting((2, 4, 5))
    for field, plane in enumerate(values):
        place = {"PositionX": [100 - 10.0 * field], "PositionY": [3.0]}
        place |= {"PositionXUnit": ["µm"], "PositionYUnit": ["µm"]}
        sizes = {"PhysicalSizeX": 2, "PhysicalSizeY": 2, "Plane": place}
        tifffile.imwrite(raw / f"f{field}.ome.tif", plane, metadata=sizes)
    image = sw.convert(sw.open_source(raw, pattern="f{field}.ome.tif"), out)
    assert_array_equal(image["0"][...], np.hstack(values[::-1]))


def test_numpy_files_take_a_pattern_too(raw, out):
    raw.mkdir()
    for t, plane in enumerate(values := counting((3, 4, 5))):
        np.save(raw / f"{t}.npy", plane)
    level = sw.convert(sw.open_source(raw, pattern="{t}.npy"), out)["0"]
    assert level.dimension_names == ("t", "y", "x")
    assert_array_equal(level[...], values)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{c}_{z}.png", r"matches no file .* such as a_z01\.tif"),
        ("*_z{z}.tif", r"a_z01\.tif and .*b_z01\.tif get the same place"),
        ("{c}_z{z}.tif", r"missing: there is no file like .*b_z02\.tif"),
        ("{channel}_z{z}.tif", "its parts must be some of"),
        ("*.tif", "its parts must be some of"),
        ("{row}_z{z}.tif", "both {row} and {column}"),
        ("{c_z{z}.tif", "expected text"),
        (7, "expected text"),
    ],
)
def test_patterns_that_cannot_work_say_why(raw, pattern, message):
    write_named(raw, ["a_z01.tif", "a_z02.tif", "b_z01.tif", "b_z03.tif", "a_z03.tif"])
    with pytest.raises(sw.ShardwiseError, match=message):
        sw.open_source(raw, pattern=pattern)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("A1_1_z1 A1_1_z2 overview", r"leaves out .*overview\.tif"),
        ("A1_1_z1 A1_1_z2 A1_1_z4", r"no file like .*A1_1_z3\.tif"),
        ("A1_1_z1 A1_1_z2 A2_1_z1", r"no file like .*A2_1_z2\.tif"),
        ("A1_1_z1 A1_2_z1 A2_1_z1", r"no file like .*A2_2_z1\.tif"),
    ],
)
def test_doubtful_folders_get_a_warning(raw, names, message):
    write_named(raw, [f"{name}.tif" for name in names.split()])
    with pytest.warns(UserWarning, match=message):
        sw.open_source(raw, pattern="{well}_{field}_z{z}.tif")


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        ("s_DAPI s_GFP", "s_{c}.tif"),
        ("s_Cy5 s_DAPI", "s_{c}.tif"),
        ("t000 t001", "t{t}.tif"),
        ("x_ch1_z1 x_ch1_z2 x_ch2_z1 x_ch2_z2", "x_ch{c}_z{z}.tif"),
        ("d_A01_s1_w1 d_A01_s2_w1 d_A02_s1_w1 d_A02_s2_w1", "d_{well}_s{field}_w1.tif"),
        ("a_1_1 a_1_2 a_2_1 a_2_2", "a_{t}_{z}.tif"),
        (
            "r01c01f01p01-ch1sk1fk1fl1 r02c01f01p01-ch1sk1fk1fl1 r01c01f01p02-ch1sk1fk1fl1 "
            "r02c01f01p02-ch1sk1fk1fl1",
            "r{row}c{column}f{field}p{z}-ch{c}sk{t}fk1fl1.tif",
        ),
        ("p_B03_pos1 p_B03_pos2 p_B04_pos1 p_B04_pos2", "p_{well}_pos{field}.tif"),
    ],
)
def test_names_that_are_not_z_get_a_pattern_that_works(raw, names, pattern):
    write_named(raw, [f"{name}.tif" for name in names.split()])
    with pytest.warns(UserWarning, match=re.escape(repr(pattern))):
        sw.open_source(raw)
    sw.open_source(raw, pattern=pattern)
    sw.open_source(raw, axes="tyx")


@pytest.mark.parametrize("pattern", ["s_{c}", "s_{c}*", "s_{c}*.tif"])
def test_a_channel_is_named_by_its_whole_word_without_the_suffix(raw, out, pattern):
    write_named(raw, ["s_DAPI.tif", "s_DiI.tif"])
    assert labels(sw.convert(sw.open_source(raw, pattern=pattern), out)) == ["DAPI", "DiI"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (".", r"only in its subfolders, such as .*DAPI\.tif.* a pattern"),
        ("B03/{c}.tif", "Give the folder, and the pattern by itself"),
        ("B03/typo.nd2", r"No file matches .*typo\.nd2"),
    ],
)
def test_a_source_that_is_given_wrongly_is_not_taken_for_zarr(raw, source, message):
    write_named(raw, ["B03/DAPI.tif"])
    with pytest.raises(sw.ShardwiseError, match=message):
        sw.open_source(raw / source)


def write_stains(raw, stated):
    """A plane for each name, with what the file says of its channel."""
    raw.mkdir()
    values = counting((len(stated), 5, 6))
    for plane, (name, channel) in zip(values, stated.items(), strict=True):
        metadata = {"axes": "YX", "Channel": channel}
        tifffile.imwrite(raw / f"s_{name}.tif", plane, ome=True, metadata=metadata)
    return values


def test_channels_order_numbers_with_leading_zeros(raw, out):
    values = write_stains(raw, {"01": {}, "02": {}})
    image = sw.convert(sw.open_source(raw, pattern="s_{c}", channels=["02", "01"]), out)
    assert labels(image) == ["02", "01"]
    assert_array_equal(image["0"][...], values[::-1], strict=True)


def test_channels_that_are_only_partly_those_of_the_names_get_a_warning(raw):
    write_stains(raw, {"DAPI": {}, "GFP": {}, "Cy5": {}})
    with pytest.warns(UserWarning, match=r"\['Cy5', 'DAPI', 'GFP'\], in this order"):
        sw.open_source(raw, pattern="s_{c}", channels=["DAPI", "GFP", "Alexa 647"])


@pytest.mark.parametrize(
    ("parts", "stated", "expected"),
    [("12", ["GFP", "DAPI"], ["GFP", "DAPI"]), ("12", "aa", ["1", "2"]), ("ab", "cd", ["a", "b"])],
)
def test_what_files_state_of_their_channel_is_kept(raw, out, parts, stated, expected):
    told = zip(parts, stated, [0x00FF00FF, 0x0000FFFF], strict=True)
    values = write_stains(raw, {p: {"Name": [name], "Color": [rgba]} for p, name, rgba in told})
    image = sw.convert(sw.open_source(raw, pattern="s_{c}"), out)
    assert labels(image) == expected
    assert [c["color"] for c in image.attrs["ome"]["omero"]["channels"]] == ["00FF00", "0000FF"]
    assert_array_equal(image["0"][...], values, strict=True)


def test_a_stack_of_files_that_state_other_channels_gets_a_warning(raw):
    write_stains(raw, {"1": {"Name": ["DAPI"]}, "2": {"Name": ["GFP"]}})
    with pytest.warns(UserWarning, match=r"s_2\.tif has the channels \['GFP'\].* with \{c\}"):
        sw.open_source(raw)


def test_decimals_in_names_get_a_pattern_that_orders_them(raw, out):
    values = write_stains(raw, {"0.25um": {}, "0.5um": {}, "0.75um": {}})
    with pytest.warns(UserWarning, match=r"decimals .* such as 's_\{z\}um\.tif'"):
        sw.open_source(raw)
    image = sw.convert(sw.open_source(raw, pattern="s_{z}um.tif"), out)
    assert_array_equal(image["0"][...], values, strict=True)


def test_a_counter_after_a_dot_is_no_decimal(raw, out):
    values = write_stains(raw, {f"1.{n}": {} for n in range(1, 12)})
    assert_array_equal(sw.convert(raw, out)["0"][...], values, strict=True)


@pytest.mark.parametrize("date", ["2020-0{}-01", "2020010{}"])
def test_dates_in_names_get_a_pattern_that_makes_them_times(raw, out, date):
    values = write_stains(raw, {date.format(n): {} for n in (1, 2, 3)})
    with pytest.warns(UserWarning, match="differ in their dates") as caught:
        sw.open_source(raw)
    image = sw.convert(sw.open_source(raw, pattern=str(caught[0].message).split("'")[1]), out)
    assert image["0"].dimension_names == ("t", "y", "x")
    assert_array_equal(image["0"][...], values, strict=True)


@pytest.mark.parametrize(
    ("parts", "axis"),
    [
        (["2019-12-31", "2020-01-01", "2020-01-02"], "t"),
        (["2020-01-31_23-30-00", "2020-02-01_00-00-00", "2020-02-01_00-30-00"], "t"),
        (["z-2", "z-1", "z0", "z1"], "z"),
        (["z-1", "z0"], "z"),
        (["-0.5um", "+0.0um", "+0.5um"], "z"),
    ],
)
def test_dates_and_signed_depths_get_a_pattern_that_orders_them(raw, out, parts, axis):
    values = write_stains(raw, {part: {} for part in parts})
    with pytest.warns(UserWarning, match=rf"such as 's_z?\{{{axis}\}}(um)?\.tif'") as caught:
        sw.open_source(raw)
    image = sw.convert(sw.open_source(raw, pattern=str(caught[-1].message).split("'")[1]), out)
    assert image["0"].dimension_names == (axis, "y", "x")
    assert_array_equal(image["0"][...], values, strict=True)


def test_dates_and_signs_among_other_parts(raw, out):
    days, depths = ("2020-01-31", "2020-02-01"), (-1, 0, 1)
    values = write_stains(raw, {f"{day}_z{z}": {} for day in days for z in depths})
    with pytest.warns(UserWarning, match=r"such as 's_\{t\}_z\{z\}\.tif'"):
        sw.open_source(raw)
    image = sw.convert(sw.open_source(raw, pattern="s_{t}_z{z}.tif"), out)
    assert_array_equal(image["0"][...], np.reshape(values, (2, 3, *values[0].shape)), strict=True)


@pytest.mark.parametrize(
    ("parts", "pattern", "message"),
    [
        (["2020-01-30", "2020-01-31", "2020-02-02"], "s_{t}", r"no file like .*s_2020-02-01\.tif"),
        (["z-1", "z-2"], "s_z{z}", "every z is negative"),
    ],
)
def test_a_skipped_day_and_a_dash_that_may_be_no_sign(raw, parts, pattern, message):
    write_stains(raw, {part: {} for part in parts})
    with pytest.warns(UserWarning, match=message):
        sw.open_source(raw, pattern=pattern)
