"""Checks each include against layers.toml, and that no folder is crowded."""

import argparse
import re
import sys
from collections import Counter
from pathlib import Path

import tomllib

LAYOUT = tomllib.loads(Path(__file__).with_name("layers.toml").read_text())


def allowed_includes() -> dict[str, set[str]]:
    """For each layer, the layers that its files may include."""
    floors: list[list[str]] = LAYOUT["floors"]
    allowed = {}
    for height, floor in enumerate(floors):
        below = [layer for lower in floors[height + 1 :] for layer in lower]
        for layer in floor:
            allowed[layer] = {layer, *LAYOUT["only"].get(layer, below)}
    return allowed


def layer_of(path: str, layers: list[str]) -> str | None:
    return next((layer for layer in layers if path.startswith(f"{layer}/")), None)


def faults_in(root: Path) -> list[str]:
    allowed = allowed_includes()
    layers = list(allowed)
    files = [
        file
        for folder in ("kernels", "lib", "tools", "tests")
        for file in sorted((root / folder).rglob("*"))
        if file.suffix in {".h", ".cpp", ".cu", ".cuh", ".py"}
    ]
    faults = [
        f"{folder.relative_to(root)} has {count} source files; split it"
        for folder, count in Counter(file.parent for file in files).items()
        if count > LAYOUT["most_files_in_a_folder"]
    ]
    for file in files:
        name = file.relative_to(root).as_posix()
        if file.suffix == ".py" or name.startswith("tests/"):
            continue
        own = layer_of(name, layers)
        if own is None:
            faults.append(f"{name} is in no folder of the layout")
            continue
        pattern = r'^\s*#\s*include\s*(?:"(.*)"|<((?:kernels|lib|tools|tests)/.*)>)'
        for quoted, angled in re.findall(pattern, file.read_text(), re.MULTILINE):
            if quoted.startswith("generated/"):
                continue
            if ".." in quoted or layer_of(quoted or angled, layers) not in allowed[own]:
                faults.append(f"{name} must not include {quoted or angled}")
    return faults if files else ["there is no source file"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    root = parser.parse_args().root
    faults = faults_in(root)
    for fault in faults:
        print(fault)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
