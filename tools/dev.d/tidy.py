"""Runs clang-tidy on many files, and skips those that passed with the same inputs.

Most of clang-tidy's time goes into library headers, so files with the same flags are checked in
batches, as one translation unit. A batch keeps to one layer, within which private names seldom
collide, and is split if they do.
"""

import argparse
import functools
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

BATCH_SIZE = 40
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


@functools.cache
def tidy_version() -> str:
    return output_of(["clang-tidy", "--version"])


def changed_since(commit: str) -> set[Path] | None:
    """None where every file must be checked: the checks have changed, or git lacks the commit."""
    try:
        names = output_of(["git", "diff", "--name-only", "-z", commit, "--"])
    except subprocess.CalledProcessError:
        return None
    names += output_of(["git", "ls-files", "--others", "--exclude-standard", "-z"])
    changed = {Path(name) for name in names.split("\0") if name and Path(name).exists()}
    return None if any(path.name == ".clang-tidy" for path in changed) else changed


def sources_for(changed: set[Path], sources: list[Path]) -> list[Path]:
    """Those that changed, and for each changed header one that includes it, directly or not."""
    chosen = {source for source in sources if source in changed}
    headers = [Path(name) for name in output_of(["git", "ls-files", "*.h", "*.cuh"]).splitlines()]
    texts = {path: path.read_text() for path in {*sources, *headers} if path.exists()}
    for header in sorted(path for path in changed if path.suffix in {".h", ".cuh", ".cu"}):
        reached, newest = {header}, {header}
        while newest and reached.isdisjoint(sources):
            names = [f'"{path}"' for path in newest] + [f"<{path.name}>" for path in newest]
            newest = {path for path, text in texts.items() if any(n in text for n in names)}
            newest -= reached
            reached |= newest
        if reached.isdisjoint(chosen):
            chosen.update(sorted(reached.intersection(sources))[:1])
    return sorted(chosen)


def describe(entry: dict[str, str], build: Path) -> Source:
    """The stamp covers the flags, the checks, and the text of every header that is included."""
    words = shlex.split(entry["command"])
    compiler, *flags = words[: words.index("-o")]
    candidates = [folder / ".clang-tidy" for folder in Path(entry["file"]).parents]
    configs = [path for path in candidates if path.exists()]
    digest = hashlib.sha256(repr((flags, tidy_version())).encode())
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
        half = len(batch) // 2
        return passes(batch[:half]) & passes(batch[half:])
    if done.returncode != 0:
        print(done.stdout + done.stderr, flush=True)
        return False
    for source in batch:
        source.stamp.touch()
    return True


def batches_of(sources: list[Source]) -> list[list[Source]]:
    alike = defaultdict(list)
    for source in sorted(sources, key=lambda source: source.path):
        layer = Path(source.path).resolve().relative_to(Path.cwd()).parent.parts[:2]
        alike[source.flags, source.config, layer].append(source)
    batches = []
    for group in alike.values():
        batches += [group[first : first + BATCH_SIZE] for first in range(0, len(group), BATCH_SIZE)]
    return sorted(batches, key=len, reverse=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--since", metavar="COMMIT", help="checks only what has changed since")
    parser.add_argument("files", type=Path, nargs="+")
    arguments = parser.parse_args()

    database = json.loads((arguments.build / "compile_commands.json").read_text())
    entries = {Path(entry["file"]).resolve(): entry for entry in database}
    files = [file for file in arguments.files if file.resolve() in entries]
    for file in sorted(set(arguments.files) - set(files)):
        print(f"clang-tidy: this configuration does not build {file}")
    changed = changed_since(arguments.since) if arguments.since else None
    chosen = files if changed is None else sources_for(changed, files)
    built = [entries[file.resolve()] for file in chosen]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        sources = list(pool.map(lambda entry: describe(entry, arguments.build), built))
        unchecked = [source for source in sources if not source.stamp.exists()]
        results = list(pool.map(passes, batches_of(unchecked)))
    failures = results.count(False)
    print(f"clang-tidy: {len(sources)} of {len(files)} files, {failures} batches with findings")
    return 0 if files and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
