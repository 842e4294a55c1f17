"""Runs clang-tidy on many files at once, and skips those that passed with the same inputs."""

import argparse
import hashlib
import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# The commands are GCC's. Compiler warnings are the build's business, not clang-tidy's.
TIDY = ["clang-tidy", "--quiet", "--extra-arg=-Wno-everything"]


def output_of(command: list[str], folder: str | None = None) -> bytes:
    return subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout


def fingerprint(entry: dict[str, str]) -> str:
    """Covers the command, the checks, and the text of every header that the file includes."""
    words = shlex.split(entry["command"])
    listing = output_of([*words[: words.index("-o")], "-M", entry["file"]], entry["directory"])
    digest = hashlib.sha256(entry["command"].encode())
    digest.update(output_of([*TIDY, "--version"]))
    digest.update(output_of([*TIDY, "--dump-config", entry["file"], "--"]))
    for header in shlex.split(listing.decode().replace("\\\n", " "))[1:]:
        digest.update(Path(entry["directory"], header).read_bytes())
    return digest.hexdigest()


def passes(entry: dict[str, str], build: Path) -> bool:
    stamp = build / "tidy-passed" / fingerprint(entry)
    if stamp.exists():
        return True
    command = [*TIDY, "-p", str(build), entry["file"]]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(done.stdout + done.stderr, flush=True)
        return False
    stamp.parent.mkdir(exist_ok=True)
    stamp.touch()
    return True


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
        results = list(pool.map(lambda entry: passes(entry, arguments.build), built))
    print(f"clang-tidy: {sum(results)} of {len(results)} files passed")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
