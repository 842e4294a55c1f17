"""Runs the optbench commands in the docs' sh blocks, with the files that they name."""

import re
import sys
from pathlib import Path

from harness import ROOT, CommandTest, safetensors_bytes
from mpi_jobs import LAUNCHER, ON_THIS_HOST

FACTORY = """from torch.optim import SGD, AdamW

def make(groups, **settings):
    return (AdamW if "betas" in settings else SGD)(groups, **settings)
"""
GATE_VERDICTS = {
    "0": "PASS: no regression",
    "1": r"FAIL: \d+ regression",
    "3": r"NO VERDICT: \d+ inconclusive",
}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands_in(page):
    for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
        if not block.startswith("#!"):
            lines = block.replace("\\\n", " ").splitlines()
            yield from (
                line for line in lines if re.match(r"(mpirun .*|source <\()?optbench ", line)
            )


def cut_short(command):
    """The same command, with less to do where it would take minutes or many GiB."""
    command = command.replace("mpirun", " ".join(LAUNCHER + ON_THIS_HOST))
    if "optbench bench" in command:
        command = re.sub(r" --model \S+", "", command) + " --model 4096 --rounds 3"
        return command + (" --shard 1/4" if "speed" in command else "")
    if "-large" in command:
        return command.replace("optbench run", "optbench list")
    if "quick precision" in command:
        # A shard would make an incomplete baseline.
        return command + " --filter 'quick/*'"
    if re.search(
        "optbench run (?=[a-z]).*(precision|drift|topology|--subject)|--steps 5000", command
    ):
        # This shard has none of the cases that find the defects of PyTorch's fused optimizers.
        return command + " --shard 3/30"
    return command


class DocCommands(CommandTest):
    def setUp(self):
        super().setUp()
        (self.folder / "examples").symlink_to(ROOT / "examples")
        (self.folder / "venv").symlink_to(sys.prefix)
        (self.folder / "mine.py").write_text(FACTORY)
        (self.folder / "models/gpt2").mkdir(parents=True)
        weights = safetensors_bytes({"wte.weight": [n / 999 - 0.5 for n in range(999)]})
        (self.folder / "models/gpt2/model.safetensors").write_bytes(weights)
        for name in ("trace", "other"):
            self.optbench("run", "--model", "32x32", "--steps", "20", "--trace", name)

    def assert_gate_spoke(self, line):
        """Real times may earn any verdict, but there must be one, and the status must be its."""
        *output, status = self.shell(f"{line}; echo $?").stdout.splitlines()
        self.assertIn(status, GATE_VERDICTS)
        self.assertRegex("\n".join(output), GATE_VERDICTS[status])

    def test_each_gives_the_status_that_its_comment_says(self):
        start = f"export HOME=$PWD PATH={Path(sys.executable).parent}:$PATH; "
        seen = set()
        for page in PAGES:
            for line in commands_in(page):
                command, _, comment = line.partition(" # ")
                if command.strip() in seen:
                    continue
                seen.add(command.strip())
                with self.subTest(page=page.name, command=command):
                    if "main.json" in command and "--json" not in command:
                        self.assert_gate_spoke(start + cut_short(command))
                    else:
                        status = int(comment.strip().startswith("exits 1"))
                        self.shell(start + cut_short(command), status)
        self.assertGreater(len(seen), 30)
