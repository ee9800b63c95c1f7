import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

from sslkd.data.augment import Views

RAW = {"mean": (0, 0, 0), "std": (1 / 255,) * 3}
STILL = {"crop": False, "rotation": 0, "flip_horizontal": False, "flip_vertical": False}
RNG = np.random.default_rng(0)
ARRAYS = [RNG.integers(256, size=(*s, 3), dtype=np.uint8) for s in [(8, 8), (10, 13), (12, 10)]]


def keys(count):
    return jax.random.split(jax.random.key(0), count)


def test_the_plain_view_is_the_normalized_centre(stored):
    views = Views(size=8)
    centres = np.stack([ARRAYS[0], ARRAYS[1][1:9, 2:10], ARRAYS[2][2:10, 1:9]])
    expected = (centres / 255 - views.mean) / views.std
    assert_allclose(jax.jit(views.center_crop)(stored(ARRAYS)), expected, atol=1e-5)
    still = jax.jit(Views(size=8, **STILL).augmented)(stored(ARRAYS), keys(3))
    assert_allclose(still, expected, atol=1e-5)


def test_a_random_view_equals_scipys_mirrored_bilinear_samples(stored):
    views, arrays = Views(size=8, **RAW), ARRAYS * 10
    images = stored(arrays)
    coordinates = np.stack(jax.jit(jax.vmap(views._coordinates))(images.sizes, keys(30)), 1)
    results = jax.jit(views.augmented)(images, keys(30))
    for array, place, view in zip(arrays, coordinates, results, strict=True):
        channels = array.astype(float).transpose(2, 0, 1)
        expected = [ndimage.map_coordinates(x, place, order=1, mode="reflect") for x in channels]
        assert_allclose(view, np.stack(expected, -1), atol=0.01)


def test_views_are_rigid_and_turn_through_the_full_circle():
    sizes = np.tile([10, 13], (400, 1))
    rows, columns = jax.jit(jax.vmap(Views(size=8)._coordinates))(sizes, keys(400))
    points = np.asarray(rows + 1j * columns)
    down, right = np.diff(points, axis=1)[:, :, :-1], np.diff(points, axis=2)[:, :-1]
    assert_allclose(np.abs(down), 1, atol=1e-4)
    assert_allclose(np.abs((right / down).imag), 1, atol=1e-4)
    assert np.histogram(np.angle(down[:, 0, 0]), 8, (-np.pi, np.pi))[0].min() > 25


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"flip_horizontal": True}, lambda x: [x[1:9, 2:10], x[1:9, 2:10][:, ::-1]]),
        ({"flip_vertical": True}, lambda x: [x[1:9, 2:10], x[1:9, 2:10][::-1]]),
        ({"crop": True}, lambda x: [x[i : i + 8, j : j + 8] for i in range(3) for j in range(6)]),
    ],
)
def test_each_part_can_act_alone(stored, change, expected):
    views = Views(size=8, **RAW, **STILL | change)
    seen = np.rint(jax.jit(views.augmented)(stored(ARRAYS[1:2] * 300), keys(300))).astype(np.uint8)
    assert {x.tobytes() for x in seen} == {x.tobytes() for x in expected(ARRAYS[1])}


def test_zoom_and_jitter_stay_within_their_bounds_and_out_of_weak_views(stored):
    ramp = np.broadcast_to(np.arange(100, 140, dtype=np.uint8)[None, :, None], (40, 40, 3))
    images, keys = stored([ramp] * 200), jax.random.split(jax.random.key(0), 200)
    still = {"crop": False, "rotation": 0, "flip_horizontal": False, "flip_vertical": False}
    still |= {"size": 8, "mean": [0] * 3, "std": [1 / 255] * 3}
    slopes = np.diff(Views(**still, zoom=0.25).augmented(images, keys), axis=2)
    assert_allclose([slopes.min(), slopes.max()], [0.8, 1.25], atol=0.02)
    views = Views(**still, jitter=0.2)
    gains = views.augmented(images, keys).mean((1, 2)) / 119.5
    assert 0.8 * 0.95 < gains.min() < 0.82 and 1.18 < gains.max() < 1.2 * 1.05
    assert_allclose(views.augment_center_crop(images, keys), views.center_crop(images), atol=1e-3)
