"""The CUDA kernels as compiled, and that each rule for them can fail."""

import functools
import os
import re
import sys
import unittest
from pathlib import Path

from harness import PROGRAM, ROOT

sys.path.insert(0, str(ROOT / "tools/dev.d"))
import machine_code


@functools.cache
def dumps():
    library = PROGRAM.parents[1] / "lib/liboptbench_optim.so"
    return machine_code.dump(Path(os.environ["CUOBJDUMP"]), library)


class MachineCode(unittest.TestCase):
    def problems(self, listing=None, usage=None):
        return "\n".join(machine_code.judge(listing or dumps()[0], usage or dumps()[1])[1])

    def test_the_kernels_are_wide_unspilled_and_within_the_budget(self):
        counts, problems = machine_code.judge(*dumps())
        self.assertEqual(problems, [])
        # Adam's formula alone has 15 operations.
        self.assertGreater(counts[0].instructions_per_element, 15)

    def test_a_narrow_store_is_found(self):
        narrow = dumps()[0].replace("STG.E.128", "STG.E.64")
        self.assertIn("all fp32: 16 of an element's 28 bytes", self.problems(narrow))

    def test_local_memory_is_found(self):
        self.assertIn(
            "uses local", self.problems(usage=dumps()[1].replace("STACK:0", "STACK:8", 1))
        )
        self.assertIn("spills", self.problems(dumps()[0].replace(" FMUL ", " STL ", 1)))

    def test_too_many_slow_instructions_are_found(self):
        slow = re.sub(r" (FMUL|FADD|FFMA) ", " MUFU.RCP ", dumps()[0])
        self.assertIn("would take longer", self.problems(slow))

    def test_a_product_that_does_not_fuse_is_found(self):
        self.assertIn("fused multiply-adds", self.problems(dumps()[0].replace(" FFMA ", " FMUL ")))

    def test_a_missing_kernel_is_found(self):
        self.assertIn(
            "not those of", self.problems(dumps()[0].replace("update_kernelILi3", "other"))
        )
