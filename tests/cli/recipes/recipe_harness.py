"""Reads a recipe with --from, and runs nothing."""

import json
import re

from harness import ROOT, CommandTest

EXAMPLES = ROOT / "examples/recipes"


class RecipeTest(CommandTest):
    def write(self, text, name="train.sh"):
        (self.folder / name).write_text(text)
        return name

    def planned(self, file, *flags):
        return json.loads(self.optbench("plan", "--from", file, *flags, "--json", "-").stdout)

    def listed(self, file, *flags):
        """The axes that are not at their default, for each case."""
        ids = self.optbench("list", "--from", file, *flags).stdout.split()
        return [
            dict(part.split("=", 1) for part in id_.partition("/")[2].split(",")) for id_ in ids
        ]

    def assert_takes(self, file, *flags, **expected):
        """None stands for the axis's default."""
        (values,) = self.listed(file, *flags)
        self.assertEqual({axis: values.get(axis) for axis in expected}, expected)

    def unapplied(self, file, *flags):
        """The keys that would leave a run with no verdict."""
        said = self.optbench("list", "--from", file, *flags).stderr
        return re.findall(r"^  Unapplied: (\S+):", said, re.MULTILINE)

    def refusal(self, file, *flags, command="list"):
        return self.optbench(command, "--from", file, *flags, status=2).stderr
