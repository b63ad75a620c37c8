"""`--cluster`: a machine described in YAML. docs/planning.md lists the keys."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from tiercel.errors import UserError
from tiercel.options import values
from tiercel.options.yaml_file import Entries, YamlFile, entries_of, is_null, name_of

SHIPPED = Path(__file__).with_name("clusters")
VERSION = 1
MOST_COUNT = 2**20
MOST_ITEMS = 64
REQUIRED = object()


def _measure(units: Mapping[str, float], least: float, most: float, example: str) -> Any:
    """A reader of a number with one of `units`. The limits catch a slip of the unit."""

    def read(text: str) -> float:
        found = re.fullmatch(r"(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*(\S+)", text.strip(), re.I | re.A)
        factor = found and units.get(found[2].lower())
        if not found or not factor or not least <= float(found[1]) * factor <= most:
            raise ValueError(f"a plausible number with its unit, such as {example}")
        return float(found[1]) * factor

    return read


_DECIMAL = {prefix: 1000.0**power for power, prefix in enumerate(["", *"kmgtp"])}
_BYTES = {f"{prefix}b": factor for prefix, factor in _DECIMAL.items()} | {
    f"{prefix}ib": 1024.0**power for power, prefix in enumerate("kmgtp", start=1)
}
_RATES = {f"{unit}/s": factor for unit, factor in _BYTES.items()} | {
    prefix + bits: factor / 8 for prefix, factor in _DECIMAL.items() for bits in ("bit/s", "bps")
}
_FLOPS = {
    prefix + unit: factor
    for prefix, factor in _DECIMAL.items()
    for unit in ("flop/s", "flops", "flops/s")
}
_rate = _measure(_RATES, 1e5, 1e16, "25 GB/s or 200 Gbit/s")
_flops = _measure(_FLOPS, 1e8, 1e18, "280 Tflop/s")
_seconds = _measure({"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3}, 0, 1, "2 us")
_bytes = _measure(_BYTES, 1e6, 1e18, "256 GiB")


def _size(text: str) -> int:
    return round(float(_bytes(text)))


def _bandwidth(text: str) -> float:
    if re.search(r"[kKMGTP]b/s", text):
        raise ValueError("GB/s for bytes or Gbit/s for bits, since Gb/s is used for both")
    return float(_rate(text))


def _count(text: str) -> int:
    if not re.fullmatch(r"\d{1,7}", text.strip(), re.A) or not 1 <= int(text) <= MOST_COUNT:
        raise ValueError(f"a whole number from 1 to {MOST_COUNT}")
    return int(text)


def _name(text: str) -> str:
    if not 0 < len(text) <= 100 or re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", text):
        raise ValueError("one line of up to 100 characters")
    return text


def _version(text: str) -> int:
    if text != str(VERSION):
        raise ValueError(f"{VERSION} in this release of Tiercel")
    return VERSION


@dataclass(frozen=True)
class Key:
    read: "values.Reader[Any] | dict[str, Key]"
    default: object = REQUIRED
    is_list: bool = False


GPU = {
    "name": Key(_name, "GPU"),
    "memory": Key(_size),
    "flops": Key(_flops),
    "fp32_flops": Key(_flops, None),
    "memory_bandwidth": Key(_bandwidth),
    "host_bandwidth": Key(_bandwidth),
}
PEER_GROUP = {"size": Key(_count), "stride": Key(_count, 1), "bandwidth": Key(_bandwidth)}
PATH = {
    "name": Key(_name, "disk"),
    "size": Key(_size),
    "read": Key(_bandwidth),
    "write": Key(_bandwidth),
    "shared": Key(_bandwidth, None),
}
CLUSTER = {
    "version": Key(_version, VERSION),
    "name": Key(_name, None),
    "nodes": Key(_count, 1),
    "ranks_per_node": Key(_count, 1),
    "memory": Key(_size),
    "memory_bandwidth": Key(_bandwidth),
    "cpu_flops": Key(_flops),
    "gpu": Key(GPU, None),
    "peer_bandwidth": Key(_bandwidth, None),
    "peer_groups": Key(PEER_GROUP, [], is_list=True),
    "network_bandwidth": Key(_bandwidth, None),
    "latency": Key(_seconds, 2e-6),
    "storage": Key(PATH, [], is_list=True),
}


def read_cluster(name: Path) -> dict[str, Any]:
    """Every key, with sizes in bytes and rates per second. A file wins over a shipped name."""
    file = YamlFile(_find(name), "--cluster", "a cluster's keys", "memory: 256 GiB")
    cluster = _read_keys(file, file.entries(), CLUSTER, "", str(file.path))
    cluster["name"] = cluster["name"] or ascii(name.stem)[1:-1]
    for key, count in (("peer_bandwidth", "ranks_per_node"), ("network_bandwidth", "nodes")):
        if cluster[key] is None and cluster[count] > 1:
            raise UserError(f"{file.path}: {key} is missing, and {count} is above 1. Add it.")
        cluster[key] = cluster[key] or 0.0
    if gpu := cluster["gpu"]:
        gpu["fp32_flops"] = gpu["fp32_flops"] or gpu["flops"] / 16
    return cluster


def _find(name: Path) -> Path:
    shipped = {file.stem: file for file in sorted(SHIPPED.glob("*.yaml"))}
    if not os.path.isfile(name) and str(name).lower() in shipped:
        return shipped[str(name).lower()]
    if not os.path.lexists(name):
        raise UserError(
            f"--cluster: there is no file {name}. Give a file, or one of {', '.join(shipped)}."
        )
    return name


def _read_keys(
    file: YamlFile, entries: Entries, keys: Mapping[str, Key], prefix: str, place: str
) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, node in entries:
        name, here = name_of(key), file.place(key.start_mark)
        if name not in keys:
            guesses = get_close_matches(name[:100], list(keys), n=1)
            remedy = f"Did you mean {guesses[0]}?" if guesses else f"Use {', '.join(keys)}."
            raise UserError(f"{here}: there is no key {prefix}{name[:100]}. {remedy}")
        if name in found:
            raise UserError(f"{here}: {prefix}{name} is given twice. Remove one.")
        found[name] = None if is_null(node) else _read_value(file, node, keys[name], prefix + name)
    for name, about in keys.items():
        if found.get(name) is None:
            if about.default is REQUIRED:
                raise UserError(f"{place}: {prefix}{name} is missing. Add it.")
            found[name] = about.default
    return found


def _read_value(file: YamlFile, node: yaml.Node, key: Key, name: str) -> object:
    place = file.place(node.start_mark)
    if key.is_list:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if len(items) > MOST_ITEMS:
            raise UserError(f"{place}: {name} takes at most {MOST_ITEMS} entries.")
        return [_read_value(file, item, Key(key.read), name) for item in items]
    if isinstance(key.read, dict):
        if (entries := entries_of(node)) is None:
            raise UserError(f"{place}: {name} takes the keys {', '.join(key.read)}.")
        return _read_keys(file, entries, key.read, f"{name}.", place)
    text = node.value if isinstance(node, yaml.ScalarNode) else ""
    try:
        return key.read(text)
    except ValueError as expected:
        raise UserError(f"{place}: {name} takes {expected}, not {text[:100]!r}.") from None
