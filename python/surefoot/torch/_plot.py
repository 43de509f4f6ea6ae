"""The picture of a monitored run."""

import io
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from surefoot.torch._history import Sample, StepSummary

try:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ImportError as cause:
    raise ImportError("plot() needs matplotlib: pip install 'surefoot[plot]'") from cause

# Each one's title, and the range of its colours.
_HEAT_MAPS = {
    "grad_norm": ("gradient norm / the tensor's own median", 1e-2, 1e2),
    "update_ratio": ("update / weight", 1e-5, 1e-1),
}
_KEY = (
    "Black: no gradient, or no change.    Dark grey: the weight was zero.    Magenta: not finite."
)
_MAX_LABELS, _MAX_LABEL_LENGTH = 300, 70
_INCHES_PER_LABEL = 0.13
# Names must not reach TeX, and stay text that can be searched in an SVG file.
_PLAIN_TEXT: Any = {"text.usetex": False, "svg.fonttype": "none"}


def draw(
    steps: list[StepSummary],
    samples: list[Sample],
    trainable: list[str | int],
    path: str | os.PathLike[str],
) -> None:
    names = list(dict.fromkeys([*trainable, *(name for it in samples for name in it.tensors)]))
    rows = max(min(len(names), _MAX_LABELS) * _INCHES_PER_LABEL, 1.5)
    with matplotlib.rc_context(_PLAIN_TEXT):
        figure = Figure(figsize=(12, rows + 4), layout="constrained")
        layout = figure.subplot_mosaic([["norm", "norm"], [*_HEAT_MAPS]], height_ratios=[2.5, rows])
        _draw_norm(layout["norm"], steps, samples)
        for field in _HEAT_MAPS:
            _draw_heat_map(figure, layout[field], field, names, samples)
        _label_rows(layout["grad_norm"], names)
        for axes in layout.values():
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        figure.supxlabel(_KEY, fontsize=9)
        # An unknown format must leave an earlier file as it is.
        image = io.BytesIO()
        figure.savefig(image, format=Path(path).suffix[1:] or "png", dpi=120)
    Path(path).write_bytes(image.getvalue())


def _draw_norm(axes: Axes, steps: list[StepSummary], samples: list[Sample]) -> None:
    # Without a guard, only the samples have a norm.
    norms = {it.step: math.hypot(*(one.grad_norm for one in it.tensors.values())) for it in samples}
    norms |= {it.step: it.grad_norm for it in steps if it.grad_norm is not None}
    drawn = {step: norm for step, norm in sorted(norms.items()) if 0 < norm < math.inf}
    axes.semilogy([*drawn], [*drawn.values()], linewidth=0.8, marker="." if len(drawn) < 50 else "")
    for label, marker, spikes in (
        ("skipped spike", "rx", [it.step for it in steps if it.is_spike and it.skipped]),
        ("clipped spike", "C1v", [it.step for it in steps if it.is_spike and not it.skipped]),
    ):
        if spikes:
            axes.plot(spikes, [norms[it] for it in spikes], marker, label=label)
    if bad := [it.step for it in steps if it.has_nonfinite]:
        transform = axes.get_xaxis_transform()
        axes.vlines(bad, 0, 1, "k", "dotted", label="not finite", transform=transform)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False)
    axes.set(xlabel="step", ylabel="gradient norm")


def _draw_heat_map(
    figure: Figure, axes: Axes, field: str, names: list[str | int], samples: list[Sample]
) -> None:
    axes.set(xlabel="step", yticks=[])
    title, low, high = _HEAT_MAPS[field]
    axes.set_title(title, fontsize=10)
    if not samples or not names:
        return
    values = np.array(
        [[getattr(it.tensors.get(name), field, 0.0) for it in samples] for name in names]
    )
    if field == "grad_norm":
        for row in values:
            usual = row[(row > 0) & np.isfinite(row)]
            row /= np.median(usual) if usual.size else 1
    infinite = high * 2 if field == "grad_norm" else math.nan
    shown = np.select([values == 0, np.isinf(values)], [low / 2, infinite], values.clip(low, high))
    colours = matplotlib.colormaps["coolwarm"].with_extremes(under="k", over="magenta", bad="0.45")
    starts = [it.step for it in samples]
    edges = [*starts, 2 * starts[-1] - starts[-2] if len(starts) > 1 else starts[-1] + 1]
    scale = LogNorm(low * 0.999, high * 1.001)
    rows = np.arange(len(names) + 1) - 0.5
    mesh = axes.pcolormesh(edges, rows, shown, cmap=colours, norm=scale, rasterized=True)
    axes.invert_yaxis()
    figure.colorbar(mesh, ax=axes, extend="both", aspect=40)


def _label_rows(axes: Axes, names: list[str | int]) -> None:
    rows = range(0, len(names), math.ceil(len(names) / _MAX_LABELS) or 1)
    # Control characters have no glyphs, and are not allowed in an SVG file.
    labels = ["".join(it if it.isprintable() else "?" for it in str(names[row])) for row in rows]
    short = [it if len(it) <= _MAX_LABEL_LENGTH else "…" + it[-_MAX_LABEL_LENGTH:] for it in labels]
    axes.set_yticks(rows, short, fontsize=7, parse_math=False)
