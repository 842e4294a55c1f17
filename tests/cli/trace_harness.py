"""Saves traces in a test's folder, and reads what `check` makes of them."""

import json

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
