"""Saves traces in a test's folder, and reads what `check` makes of them."""

import json
import re

from harness import CommandTest, refuse_constant


class TraceTest(CommandTest):
    def save(self, steps):
        folder = self.folder / f"trace-{len(list(self.folder.iterdir()))}"
        for step in steps:
            step.save(folder)
        return folder

    def checked(self, folder, *flags, status=0):
        """Its case, with its checks by name."""
        done = self.optbench("check", folder, *flags, "--json", "-", status=status)
        (case,) = json.loads(done.stdout, parse_constant=refuse_constant)["cases"]
        return case | {"checks": {check["name"]: check for check in case["checks"]}}

    def failure(self, folder, check="step"):
        result = self.checked(folder, status=1)["checks"][check]
        self.assertEqual(result["status"], "fail", result)
        return result

    def fails_until_allowed(self, folder, check, words):
        """The flag that the failure names must make it pass, and be listed in the report."""
        cause = self.failure(folder, check)["cause"]
        self.assertIn(words, cause)
        kind = re.search(r"--allow (\S+)$", cause)[1]
        (allowed,) = self.checked(folder, "--allow", kind)["allowed"]
        self.assertEqual(allowed.split(":")[0], kind.split(":")[0])
