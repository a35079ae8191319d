"""Against the real package. CAREamics' own stitching in memory gives the expected values."""

import doctest
import inspect
import os
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import zarr
from careamics import CAREamist, ImageStackLoading
from careamics.config import create_advanced_care_config, create_advanced_n2v_config
from careamics.dataset.image_region_data import ImageRegionData
from careamics.dataset.image_stack import ZarrImageStack
from careamics.dataset.patching import TiledPatching
from numpy.testing import assert_allclose, assert_array_equal
from ome_zarr_models.v05.hcs import HCS
from ome_zarr_models.v05.image import Image

import shardwise as sw
from shardwise.careamics import PredictionWriter, load_stacks, predict

TILES = {"tile": 32, "overlap": 16}


@pytest.fixture(scope="session")
def nuclei(microscopy):
    """Real planes, czyx (2, 6, 68, 67)."""
    return sw.open(microscopy / "6001240_labels_v0.5.zarr/2")[:, 100:106]


@pytest.fixture(scope="session")
def careamist(microscopy, tmp_path_factory):
    """Noise2Void, trained on a sharded real image whose channels and planes are the samples."""
    config = create_advanced_n2v_config(
        experiment_name="nuclei",
        data_type="custom",
        axes="STYX",
        patch_size=(32, 32),
        batch_size=4,
        num_epochs=1,
        num_steps=10,
        in_memory=False,
        num_workers=0,
        model_params={"num_channels_init": 8, "depth": 2},
        seed=1,
    )
    model = CAREamist(config, work_dir=tmp_path_factory.mktemp("work"), enable_progress_bar=False)
    image = microscopy / "6001240_labels_v0.5.zarr"
    model.train(train_data=image, loading=ImageStackLoading(load_stacks))
    return model


@pytest.mark.parametrize("public", [PredictionWriter, load_stacks, predict])
def test_a_docstring_explains_each_parameter_and_its_example_runs(
    public, careamist, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    text, names = inspect.getdoc(public), {"np": np, "sw": sw, "careamist": careamist}
    assert all(f"\n    {name}: " in text for name in inspect.signature(public).parameters)
    example = doctest.DocTestParser().get_doctest(text, names, public.__name__, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > failed == 0


def in_memory(careamist, values):
    planes = values.reshape(-1, *values.shape[-2:])
    [result], _ = careamist.predict(
        planes,
        axes="SYX",
        data_type="array",
        in_memory=True,
        tile_size=(32, 32),
        tile_overlap=(16, 16),
        batch_size=1,
    )
    assert result.std() > 0
    return result.reshape(values.shape)


def make_plate(path, wells):
    """OME-Zarr 0.4 as zarr-python writes it, with two levels and a label in each field."""
    plate = {
        "version": "0.4",
        "rows": [{"name": "B"}],
        "columns": [{"name": name} for name in wells],
        "wells": [{"path": f"B/{n}", "rowIndex": 0, "columnIndex": i} for i, n in enumerate(wells)],
    }
    root = zarr.create_group(path, zarr_format=2, attributes={"plate": plate})
    kinds = ["time", "channel", "space", "space", "space"]
    axes = [{"name": name, "type": kind} for name, kind in zip("tczyx", kinds, strict=True)]
    for name, values in wells.items():
        well = root.create_group(f"B/{name}", attributes={"well": {"images": [{"path": "0"}]}})
        for where in ("0", "0/labels/cells"):
            image, levels = well.create_group(where), []
            for n in range(2):
                image.create_array(str(n), data=values[..., :: 2**n, :: 2**n])
                scale = {"type": "scale", "scale": [1, 1, 1, 2**n, 2**n]}
                levels.append({"path": str(n), "coordinateTransformations": [scale]})
            image.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": levels}]


def regions_of(stacks):
    """What a model that returns its input would give a writer."""
    patching = TiledPatching([stack.data_shape for stack in stacks], (32, 32), (8, 8))
    for spec in map(patching.get_patch_spec, range(patching.n_patches)):
        stack = stacks[spec["data_idx"]]
        yield ImageRegionData(
            data=stack.extract_patch(spec["sample_idx"], None, spec["coords"], (32, 32)),
            source=stack.source,
            data_shape=stack.data_shape,
            dtype=str(stack.data_dtype),
            axes=stack.original_axes,
            target_axes=stack.original_axes,
            original_data_shape=stack.original_data_shape,
            region_spec=spec,
            additional_metadata={},
        )


@pytest.mark.parametrize("axes", ["SCYX", "CZYX", "ZCYX", "CYXT", "TSYX"])
@pytest.mark.parametrize("zipped", [False, True])
def test_patches_equal_those_of_careamics_own_stack(nuclei, tmp_path, axes, zipped):
    group = zarr.create_group(tmp_path / "data.zarr")
    group.create_array("image", data=nuclei, chunks=(1, 2, 16, 16), shards=(2, 2, 32, 32))
    source = tmp_path / "data.zarr"
    [ours] = load_stacks(shutil.make_archive(source, "zip", source) if zipped else source, axes)
    theirs = ZarrImageStack(group, "image", axes)
    for name in ("data_shape", "data_dtype", "original_data_shape", "chunks", "shards"):
        assert getattr(ours, name) == getattr(theirs, name)
    rank = len(ours.data_shape) - 2
    for channels in [None, [1, 0]] if "C" in axes else [None]:
        patch = (ours.data_shape[0] - 1, channels, (1, 3, 40)[:rank], (4, 70, 32)[:rank])
        assert_array_equal(ours.extract_patch(*patch), theirs.extract_patch(*patch), strict=True)


def test_a_prediction_equals_careamics_own_and_keeps_the_layout(careamist, nuclei, tmp_path):
    layout = {"chunks": (1, 1, 16, 16), "shards": (1, 4, 32, 48)}
    source = sw.create_array(tmp_path / "source", data=nuclei, **layout)
    result = predict(careamist, source, tmp_path / "result", batch_size=1, **TILES)
    assert (result.chunks, result.shards) == tuple(layout.values())
    expected = in_memory(careamist, nuclei)
    assert_array_equal(zarr.open_array(tmp_path / "result")[...], expected, strict=True)

    with pytest.raises(FileExistsError, match="overwrite"):
        predict(careamist, source, tmp_path / "result", **TILES)
    layout = {"chunks": (1, 2, 8, 8), "shards": (2, 2, 64, 64)}
    result = predict(careamist, source, tmp_path / "result", overwrite=True, **TILES, **layout)
    assert (result.chunks, result.shards) == tuple(layout.values())
    assert_allclose(result[...], expected, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:When switching to axes with 'C'")
def test_each_well_of_a_plate_gets_its_own_prediction(careamist, nuclei, tmp_path):
    wells = {"03": nuclei[None, :, :2], "04": nuclei[None, :, 2:4, :50, :20]}
    make_plate(tmp_path / "plate", wells)
    # A batch of 7 holds tiles of both wells.
    result = predict(careamist, tmp_path / "plate", tmp_path / "result", batch_size=7, **TILES)
    for name, values in wells.items():
        assert list(result[f"B/{name}/0"]) == ["0"]
        assert_allclose(result[f"B/{name}/0/0"][...], in_memory(careamist, values), rtol=1e-4)
        Image.from_zarr(zarr.open_group(tmp_path / f"result/B/{name}/0", mode="r"))
    HCS.from_zarr(zarr.open_group(tmp_path / "result", mode="r"))


def test_a_3d_model_makes_channels_out_of_none(nuclei, tmp_path):
    values = np.tile(nuclei[0], (2, 1, 1))
    source = sw.create_array(
        tmp_path / "source", data=values, chunks=8, shards=16, dimension_names=list("zyx")
    )
    truth = sw.create_array(tmp_path / "truth", data=np.stack([values, values // 2]))
    config = create_advanced_care_config(
        experiment_name="split",
        data_type="custom",
        axes="ZYX",
        target_axes="CZYX",
        n_channels_out=2,
        patch_size=(8, 16, 16),
        batch_size=2,
        num_epochs=1,
        num_steps=2,
        num_workers=0,
        model_params={"num_channels_init": 8, "depth": 2},
        independent_channels=False,
    )
    model = CAREamist(config, work_dir=tmp_path, enable_progress_bar=False)
    data = dict.fromkeys(["train_data", "val_data"], source)
    data |= dict.fromkeys(["train_data_target", "val_data_target"], truth)
    model.train(**data, loading=ImageStackLoading(load_stacks))
    result = predict(model, source, tmp_path / "result", tile=(8, 32, 32), overlap=(4, 8, 8))
    [expected], _ = model.predict(
        values, data_type="array", tile_size=(8, 32, 32), tile_overlap=(4, 8, 8)
    )
    assert (result.dimension_names, result.shards) == (tuple("czyx"), (1, 16, 16, 16))
    assert_array_equal(result[...], expected, strict=True)


def test_two_processes_share_a_prediction(careamist, nuclei, tmp_path):
    sw.create_group(tmp_path / "source").create_array("a/b", data=nuclei, chunks=16, shards=64)
    script = tmp_path / "script.py"
    script.write_text(
        textwrap.dedent(f"""
            from careamics import CAREamist
            from lightning.pytorch import Trainer
            from shardwise.careamics import predict

            model = CAREamist(checkpoint_path="{careamist.get_checkpoints()[-1]}", work_dir=".")
            model.trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False)
            predict(model, "source", "result", tile=32, overlap=16)
        """)
    )
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, script], cwd=tmp_path, env=os.environ | loopback, check=True)
    result = zarr.open_group(tmp_path / "result", mode="r")["a/b"][...]
    assert_allclose(result, in_memory(careamist, nuclei), rtol=1e-4)


def test_the_writer_takes_tiles_in_any_order_and_flushes_itself(nuclei, tmp_path):
    wells = {"03": nuclei[None, :, :2], "04": nuclei[None, :, 2:4]}
    make_plate(tmp_path / "plate", wells)
    regions = list(regions_of(load_stacks(tmp_path / "plate", "TCSYX")))
    regions = [regions[n] for n in np.random.default_rng(0).permutation(len(regions))]
    writer = PredictionWriter(tmp_path / "plate", tmp_path / "result")
    for at in range(0, len(regions) - 1, 5):
        writer.write_batch(None, regions[:-1][at : at + 5])
    with pytest.raises(FileNotFoundError, match="unfinished"):
        sw.open(tmp_path / "result")
    with pytest.raises(ValueError, match="ended before all tiles"):
        writer.on_predict_end(None, None)
    writer.write_batch(None, regions[-1:])
    for name, values in wells.items():
        assert_array_equal(zarr.open_array(tmp_path / f"result/B/{name}/0/0")[...], values)
    with pytest.raises(ValueError, match="predicted twice"):
        writer.write_batch(None, regions[:1])


def test_bad_input_costs_nothing(careamist, nuclei, tmp_path):
    source = sw.create_array(tmp_path / "source", data=nuclei[0])
    old = sw.create_array(tmp_path / "old", data=[1, 2])
    named = sw.create_array(
        tmp_path / "named", shape=(2, 2, 2, 40, 40), dtype="u1", dimension_names=list("tczyx")
    )
    for image, settings, message in [
        (source, {}, "axes 'STYX' do not fit"),
        (named, {}, "Cannot match the axes"),
        (source, {"axes": "SYX", "tile": (32, 32, 32)}, "3 lengths for 2 axes"),
        (source, {"axes": "SYX", "overlap": 32}, "(?i)overlap"),
        (source, {"axes": "SYX", "chunks": 5, "shards": 8}, "no multiple of chunks"),
        (old, {}, "the same place"),
        (sw.create_group(tmp_path / "empty"), {}, "holds no image"),
    ]:
        with pytest.raises(ValueError, match=message):
            predict(careamist, image, tmp_path / "old", overwrite=True, **TILES | settings)
    assert sw.open(tmp_path / "old")[:].tolist() == [1, 2]
