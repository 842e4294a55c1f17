"""Follows each page of the manual in an empty folder, and holds it to the output that it shows."""

import re
import sys
from pathlib import Path

from harness import ROOT, CommandTest
from manual import PAGES, examples_in, shows
from mpi_jobs import LAUNCHER, ON_THIS_HOST

GATE_VERDICTS = {
    "0": "PASS: no regression",
    "1": r"FAIL: \d+ regression",
    "3": r"NO VERDICT: \d+ inconclusive",
}
# The other commands build or install, which test_install.py covers.
FOLLOWED = re.compile(r"(mpirun .*|source <\()?optbench |python |sed ")


def cut_short(command):
    """The same command, with less to do where it would take minutes or many GiB."""
    command = command.replace("mpirun", " ".join(LAUNCHER + ON_THIS_HOST))
    if "optbench bench" in command:
        sweep = "" if "--model" in command else " --shard 1/4"
        return re.sub(r" --model \S+", "", command) + " --model 4096 --rounds 3" + sweep
    if re.search("optbench run [a-z].*--subject", command):
        return command + " --shard 3/30"
    return command


def without_figures(text):
    """A PyTorch job's values depend on the processor, so only the words are compared."""
    return re.sub(r"0x[\da-f.p+-]+|-?\d[\d,]*(\.\d+)?(e[+-]\d+)?", "0", text)


class DocCommands(CommandTest):
    def run_line(self, line):
        command, _, comment = line.partition(" # ")
        start = f"export HOME=$PWD PATH={Path(sys.executable).parent}:$PATH; "
        command = start + cut_short(command.strip())
        if "bench --baseline" not in command:
            return self.shell(command, int(comment.strip().startswith("exits 1"))).stdout
        # Real times may earn any verdict, but there must be one, and the status must be its.
        output, _, status = self.shell(f"{command}; echo -n $?").stdout.rpartition("\n")
        self.assertIn(status, GATE_VERDICTS)
        self.assertRegex(output, GATE_VERDICTS[status])
        return output

    def follow(self, page):
        """Returns the number of commands that it ran."""
        self.setUp()
        (self.folder / "examples").symlink_to(ROOT / "examples")
        count = 0
        for lines, shown in examples_in(page):
            outputs = [self.run_line(line) for line in lines if FOLLOWED.match(line)]
            count += len(outputs)
            if shown:
                printed = without_figures(outputs[-1])
                self.assertTrue(shows(without_figures(shown), printed), f"{shown}\n{outputs[-1]}")
        return count

    def test_each_command_gives_the_status_and_the_output_that_its_page_shows(self):
        count = 0
        for page in PAGES:
            with self.subTest(page=page.name):
                count += self.follow(page)
        self.assertGreater(count, 25)

    def test_the_example_of_a_trace_passes(self):
        page = (ROOT / "docs/reference/traces.md").read_text()
        self.finish([sys.executable, "-c", page.partition("```python\n")[2].partition("```")[0]], 0)
        self.assertIn("PASS", self.optbench("check", ".").stdout)
