"""Fuzzes one reader, starting from the project's own samples.

fuzz.py build/sanitize/bin/optbench_fuzz script -max_total_time=600 -artifact_prefix=/tmp/
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SAMPLES = {
    "safetensors": ["tests/data/*.safetensors"],
    "trace": ["tests/data/traces/*/step-000002*"],
    "log": ["tests/data/traces/recorder-restart/log-*"],
    "passes": ["tests/data/traces/recorder-passes/passes-*"],
    "checkpoint": ["tests/data/checkpoint-v1.safetensors"],
    "manifest": ["tests/data/sharded-checkpoint-v1/checkpoint.json"],
    "config": ["tests/data/configs/*"],
    "suite": ["suites/*", "tests/data/suite-v1.jsonc"],
    "script": ["examples/recipes/*.sh", "tests/data/recipes/*.bash"],
    "recipe": ["examples/recipes/*.yaml", "examples/recipes/*.json", "tests/data/recipes/*.yaml"],
    "toml": ["examples/recipes/*.toml"],
    "report": ["results/baselines/quick.json", "tests/data/report-v1.json"],
}


def inputs_from(path):
    data = path.read_bytes()
    if path.suffix == ".safetensors":
        return [data[:4096], data[8 : 8 + int.from_bytes(data[:8], "little")]]
    if path.name == "checkpoint.json":
        return [json.dumps(json.loads(data)["content"]).encode()]
    return [data]


def main(program, reader, *options):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment = os.environ | {"OPTBENCH_READER": reader, "TMPDIR": name}
        samples = [path for pattern in SAMPLES[reader] for path in sorted(ROOT.glob(pattern))]
        if reader == "checkpoint":
            samples.append(folder / "own.safetensors")
            (folder / "empty").touch()
            saving = environment | {"OPTBENCH_SAVE_CHECKPOINT": str(samples[-1])}
            subprocess.run([program, folder / "empty"], env=saving, check=True)
        inputs = [data for path in samples for data in inputs_from(path)]
        (folder / "corpus").mkdir()
        for number, data in enumerate(inputs):
            (folder / "corpus" / str(number)).write_bytes(data)
        words = sorted(set(re.findall(rb"[A-Za-z_][\w-]{2,40}", b" ".join(inputs))))[:4000]
        words += [
            b"null",
            b"-1",
            b"1e308",
            b"281474976710656",
            b"9223372036854775807",
            b"2147483648",
        ]
        (folder / "words").write_bytes(b"".join(b'"%s"\n' % word for word in words))
        limits = ["-timeout=60", "-malloc_limit_mb=512", "-rss_limit_mb=4096", "-verbosity=0"]
        command = [program, folder / "corpus", f"-dict={folder / 'words'}", *limits, *options]
        return subprocess.run(
            [*command, "-print_final_stats=1"], env=environment, check=False
        ).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
