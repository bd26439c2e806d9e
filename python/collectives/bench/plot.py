"""Draws the benchmark's rows: bus bandwidth and extra memory against size."""

import math
from pathlib import Path
from typing import Any

_COLOURS = {"densecoll": "#0072b2", "gloo": "#d55e00", "mpi4py": "#009e73", "nccl": "#cc79a7"}
_COLOURS |= {"native": "#e69f00", "direct": "#56b4e9", "deepspeed": "#000000", "oneccl": "#999999"}
_DASHES = ["-", "--", ":", "-."]
_MARKERS = "os^Dvx+*PXhp<>1"  # With the dashes, 60 looks.
_VARIANT_KEYS = ["type", "layout", "redop", "root", "channels"]


def _size_in_words(size: int) -> str:
    power = min(size.bit_length() - 1, 30) // 10
    return f"{size / 1024**power:.4g} {['B', 'KiB', 'MiB', 'GiB'][power]}"


def _distinct(rows: list[dict[str, Any]], key: str) -> list[Any]:
    return list(dict.fromkeys(row.get(key) for row in rows))


def draw(rows: list[dict[str, Any]], setup: dict[str, Any], path: Path) -> None:
    """A column per collective. A contender has one colour, and each kind of tensor one dash."""
    from matplotlib.figure import Figure

    rows = [row for row in rows if row["size"] > 0]
    varied = [key for key in _VARIANT_KEYS if len(set(_distinct(rows, key)) - {"none", None}) > 1]
    if "channels" in setup:  # The channels follow from the size, and name no line.
        varied = [key for key in varied if key != "channels"]
    fixed = [str(rows[0][key]) for key in ("type", "layout") if key not in varied]

    def variant_of(row: dict[str, Any]) -> str:
        prefixes = {"channels": "C=", "root": "root="}
        given = [key for key in varied if row[key] not in ("none", None)]
        return " ".join(f"{prefixes.get(key, '')}{row[key]}" for key in given)

    variants = list(dict.fromkeys(map(variant_of, rows)))
    names = _distinct(rows, "collective")
    width = max(3.4 * len(names), 8)
    backends = len(_distinct(rows, "backend"))
    columns = backends if len(variants) <= 4 else int(width / 3.6)
    height = 6 + 0.22 * math.ceil(backends * len(variants) / columns)
    figure = Figure(figsize=(width, height), layout="constrained")
    grid = figure.subplots(2, len(names), sharex=True, sharey="row", squeeze=False)
    powers = sorted({1 << round(math.log2(row["size"])) for row in rows})
    ticks = powers[::-1][:: math.ceil(len(powers) / 4)]
    legend = {}
    for name, (speed, memory) in zip(names, grid.T, strict=True):
        lines: dict[tuple[str, str], list[dict[str, Any]]] = {}
        for row in rows:
            if row["collective"] == name:
                lines.setdefault((row["backend"], variant_of(row)), []).append(row)
        for (backend, variant), points in lines.items():
            index = variants.index(variant)
            dash, marker = _DASHES[index % len(_DASHES)], _MARKERS[index % len(_MARKERS)]
            look = {"color": _COLOURS[backend], "linestyle": dash, "marker": marker, "ms": 3.5}
            sizes = [point["size"] for point in points]
            extras = [point["extra_bytes"] for point in points]
            (line,) = speed.plot(sizes, [point["busbw_gbps"] for point in points], **look)
            memory.plot(sizes, [None if e is None else e / (1 << 20) for e in extras], **look)
            legend[f"{backend} {variant}".strip()] = line
        speed.set_title(name)
        memory.set_xscale("log", base=2)
        memory.set_xticks(ticks, map(_size_in_words, ticks))
        memory.minorticks_off()
        memory.set_xlabel("size")
    for axes in grid.flat:
        axes.grid(alpha=0.3)
    for axes, label in zip(grid[:, 0], ["bus bandwidth (GB/s)", "extra memory (MiB)"], strict=True):
        axes.set_ylabel(label)
        axes.set_ylim(bottom=0)
    labels = sorted(legend)
    figure.legend(
        [legend[label] for label in labels], labels, loc="outside lower center", ncols=columns
    )
    ranks = f"{setup['ranks']} ranks over {setup['transport']}"
    if setup.get("native_transport", setup["transport"]) != setup["transport"]:
        ranks += f" (native over {setup['native_transport']})"
    figure.suptitle(", ".join([ranks, *fixed, setup["processor"]]))
    figure.savefig(path, dpi=110)
