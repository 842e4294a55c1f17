"""Runs clang-tidy on many files, and skips those that passed with the same inputs.

Most of clang-tidy's time goes into library headers, so files with the same flags are checked in
batches, as one translation unit. A batch whose private names collide is split.
"""

import argparse
import hashlib
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

BATCH_SIZE = 16
# The flags are GCC's, and compiler warnings are the build's business.
EXTRA_FLAGS = ["-Wno-everything", "-Xclang", "-analyzer-config", "-Xclang", "mode=shallow"]


@dataclass(frozen=True)
class Source:
    path: str
    flags: tuple[str, ...]
    config: Path
    stamp: Path


def output_of(command: list[str]) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def describe(entry: dict[str, str], build: Path) -> Source:
    """The stamp covers the flags, the checks, and the text of every header that is included."""
    words = shlex.split(entry["command"])
    compiler, *flags = words[: words.index("-o")]
    candidates = [folder / ".clang-tidy" for folder in Path(entry["file"]).parents]
    configs = [path for path in candidates if path.exists()]
    digest = hashlib.sha256(repr((flags, output_of(["clang-tidy", "--version"]))).encode())
    listing = output_of([compiler, *flags, "-M", entry["file"]])
    for path in [*configs, *map(Path, shlex.split(listing.replace("\\\n", " "))[1:])]:
        digest.update(path.read_bytes())
    stamp = build / "tidy-passed" / digest.hexdigest()
    return Source(entry["file"], tuple(flags), configs[0], stamp)


def passes(batch: list[Source]) -> bool:
    stamps = batch[0].stamp.parent
    stamps.mkdir(exist_ok=True)
    # Within the repository, so that a nested configuration finds its parent.
    with tempfile.TemporaryDirectory(dir=stamps) as folder:
        shutil.copy(batch[0].config, folder)
        # The analyzer follows included source files only from a file with this name.
        unit = Path(folder, "UnifiedSource.cpp")
        unit.write_text("".join(f'#include "{source.path}"  // NOLINT\n' for source in batch))
        command = ["clang-tidy", "--quiet", str(unit), "--"]
        command += [*batch[0].flags, *EXTRA_FLAGS]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if len(batch) > 1 and "[clang-diagnostic-error" in done.stdout:
        return passes(batch[::2]) & passes(batch[1::2])
    if done.returncode != 0:
        print(done.stdout + done.stderr, flush=True)
        return False
    for source in batch:
        source.stamp.touch()
    return True


def batches_of(sources: list[Source]) -> list[list[Source]]:
    alike = defaultdict(list)
    for source in sources:
        alike[source.flags, source.config].append(source)
    batches = []
    for group in alike.values():
        batches += [group[first : first + BATCH_SIZE] for first in range(0, len(group), BATCH_SIZE)]
    return sorted(batches, key=len, reverse=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("files", type=Path, nargs="+")
    arguments = parser.parse_args()

    database = json.loads((arguments.build / "compile_commands.json").read_text())
    entries = {Path(entry["file"]).resolve(): entry for entry in database}
    built = [entries[file.resolve()] for file in arguments.files if file.resolve() in entries]
    for file in arguments.files:
        if file.resolve() not in entries:
            print(f"clang-tidy: this configuration does not build {file}")
    with ThreadPoolExecutor(arguments.jobs) as pool:
        sources = list(pool.map(lambda entry: describe(entry, arguments.build), built))
        unchecked = [source for source in sources if not source.stamp.exists()]
        results = list(pool.map(passes, batches_of(unchecked)))
    print(f"clang-tidy: {len(sources)} files, {results.count(False)} batches with findings")
    return 0 if sources and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
