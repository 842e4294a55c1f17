"""Checks that includes point only down the layout in docs/architecture.md."""

import argparse
import re
import sys
from pathlib import Path

# These take no more than what is named, and themselves.
NARROWER = {"lib/reference": {"lib/core"}, "lib/core": set()}


def layers_in(page: Path) -> list[str]:
    """The folders of the page's table, from the top."""
    return re.findall(r"^\| `((?:lib|tools)/\w+|kernels)` \|", page.read_text(), re.MULTILINE)


def layer_of(path: str, layers: list[str]) -> str | None:
    return next((layer for layer in layers if path.startswith(f"{layer}/")), None)


def faults_in(root: Path, layers: list[str]) -> list[str]:
    faults = []
    files = [
        file
        for folder in ("kernels", "lib", "tools")
        for file in sorted((root / folder).rglob("*"))
        if file.suffix in {".h", ".cpp", ".cu", ".cuh"}
    ]
    for file in files:
        name = file.relative_to(root).as_posix()
        own = layer_of(name, layers)
        if own is None:
            faults.append(f"{name} is in no folder of the layout")
            continue
        allowed = {own, *NARROWER.get(own, layers[layers.index(own) :])}
        pattern = r'^\s*#\s*include\s*(?:"(.*)"|<((?:kernels|lib|tools|tests)/.*)>)'
        for quoted, angled in re.findall(pattern, file.read_text(), re.MULTILINE):
            if ".." in quoted or layer_of(quoted or angled, layers) not in allowed:
                faults.append(f"{name} must not include {quoted or angled}")
    return faults if files else ["there is no source file"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    root = parser.parse_args().root
    faults = faults_in(root, layers_in(root / "docs/architecture.md"))
    for fault in faults:
        print(fault)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
