"""A tensor's shape, statistics, first elements and thumbnail."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy

from .models import Tensor
from .text import clip

_CORNER_ROWS, _CORNER_COLUMNS = 4, 6
_LINE_POINTS, _CLOUD_POINTS, _PIXELS = 160, 1200, 48
_SLICE = 1 << 20


def show_element(element: Any) -> str:
    return f"{element:.5g}" if element.dtype.kind == "f" else clip(str(element), 24)


def title(shape: Sequence[int], dtype: Any) -> str:
    return f"{clip(str(dtype), 60)}[{', '.join(map(str, shape))}]"


def describe(array: Any) -> Tensor:
    tensor = Tensor(dtype=clip(str(array.dtype), 200), shape=list(array.shape), statistics={}, corner=[])
    if not array.size:
        return tensor
    plane = numpy.atleast_2d(array[(0,) * max(array.ndim - 2, 0) + (...,)])
    tensor.corner = [[show_element(one) for one in row[:_CORNER_COLUMNS]] for row in plane[:_CORNER_ROWS]]
    if array.dtype.kind in "biuf":
        with numpy.errstate(all="ignore"):
            tensor.statistics = _statistics(array.reshape(-1))
            _draw(tensor, array.squeeze())
    return tensor


def _statistics(flat: Any) -> dict[str, str]:
    lows, highs, mean, count = [], [], 0.0, 0
    for start in range(0, flat.size, _SLICE):  # in slices, so that a large tensor is not copied whole
        part = flat[start : start + _SLICE]
        if (part := part[numpy.isfinite(part)]).size:
            lows.append(part.min())
            highs.append(part.max())
            mean += float((part.astype(float) / flat.size).sum())
            count += part.size
    found = {}
    if count:
        found = {"min": show_element(min(lows)), "max": show_element(max(highs))}
        found["mean"] = f"{mean * (flat.size / count):.5g}"
    return found | ({"not finite": f"{flat.size - count:,}"} if count < flat.size else {})


def _draw(tensor: Tensor, array: Any) -> None:
    if array.size <= _CORNER_COLUMNS:
        return
    if array.ndim == 3 and array.shape[0] == 3 and array.shape[2] > 4:
        array = numpy.moveaxis(array, 0, 2)
    if array.ndim == 1:
        tensor.picture, samples = "line", _scaled(array[None, :: -(-array.size // _LINE_POINTS)])
    elif array.ndim == 2 and array.shape[1] <= 4 and array.shape[0] > 16:
        points = array[numpy.linspace(0, len(array) - 1, min(len(array), _CLOUD_POINTS)).astype(int), :2].astype(float)
        points = points[numpy.isfinite(points).all(axis=1)]
        tensor.picture, samples = "points", _scaled(points - numpy.median(points, axis=0) if points.size else points)
    else:
        colour = array.ndim == 3 and array.shape[2] in (3, 4)
        plane = array[..., :3] if colour else array[(0,) * (array.ndim - 2)]
        step = -(-max(plane.shape[:2]) // _PIXELS)
        tensor.picture, samples = "image" if colour else "heat", _scaled(plane[::step, ::step])
        samples = samples.reshape(len(samples), -1)
    tensor.samples = [[None if one != one else one for one in row] for row in samples.round(3).tolist()]


def _scaled(array: Any) -> Any:
    """From 0 to 1, with NaN for what is not finite."""
    halved = array.astype(float) / 2  # so that the range of the largest floats is finite
    finite = numpy.isfinite(halved)
    if not finite.any():
        return numpy.full(array.shape, numpy.nan)
    low, high = halved[finite].min(), halved[finite].max()
    return numpy.where(finite, (halved - low) / (high - low) if high > low else 0.5, numpy.nan)
