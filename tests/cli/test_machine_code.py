"""The CUDA kernels as compiled, and that each rule for them can fail."""

import functools
import itertools
import os
import re
import sys
import unittest
from pathlib import Path

from harness import PROGRAM, ROOT

sys.path.insert(0, str(ROOT / "tools/dev.d"))
import kernel_rows
import machine_code
import sass


@functools.cache
def dumps():
    library = PROGRAM.parents[1] / "lib/liboptbench_optim.so"
    return machine_code.dump(Path(os.environ["CUOBJDUMP"]), library)


def changed(kernel, pattern, replacement, count=0):
    """The listing, with `pattern` replaced in one kernel's code."""
    listing = dumps()[0]
    part = next(part for name, part in sass.split_kernels(listing).items() if kernel in name)
    return listing.replace(part, re.sub(pattern, replacement, part, count=count))


class MachineCode(unittest.TestCase):
    def problems(self, listing=None, usage=None):
        return "\n".join(machine_code.judge(listing or dumps()[0], usage or dumps()[1])[1])

    def test_every_kernel_is_within_its_budget(self):
        counts, problems = machine_code.judge(*dumps())
        self.assertEqual(problems, [])
        # Adam's formula alone has 15 operations.
        self.assertGreater(counts[0].instructions_per_element, 15)

    def test_other_bytes_than_those_of_the_formats_are_found(self):
        narrow = changed("update_kernelILi0E", "STG.E.128", "STG.E.64")
        self.assertIn("all fp32: it reads 16 bytes and writes 6", self.problems(narrow))
        wide = changed("measure_patch_kernelILNS0_5CodecE4E", "E.64.STRONG", "E.128.STRONG")
        self.assertIn("maximum of an fp16 master: it reads 4 bytes", self.problems(wide))

    def test_an_access_that_fills_half_of_each_sector_is_found(self):
        offsets = itertools.count(0, 16)
        adjacent = changed(
            "rounded_sum_kernel",
            r"(STRONG.SM R\d+,) \S+",
            lambda load: f"{load[1]} [R100.64+{next(offsets):#x}]",
        )
        self.assertIn("only part of its sectors", self.problems(adjacent))

    def test_local_memory_is_found(self):
        self.assertIn(
            "uses local", self.problems(usage=dumps()[1].replace("STACK:0", "STACK:8", 1))
        )
        self.assertIn("spills", self.problems(changed("update_kernelILi0E", " FMUL ", " STL ", 1)))

    def test_too_many_slow_instructions_are_found(self):
        variant = kernel_rows.VARIANTS.index(
            kernel_rows.Hot("bf16, bf16, fp32, fp8 in blocks", 8, 8)
        )
        slow = changed(f"update_kernelILi{variant}E", " (FMUL|FADD|FFMA) ", " MUFU.RCP ")
        self.assertIn("fp8 in blocks: its special instructions", self.problems(slow))

    def test_too_many_registers_are_found(self):
        usage = re.sub(r"(rounded_sum_kernel\S*\s+REG:)\d+", r"\g<1>128", dumps()[1])
        self.assertIn("its 128 registers leave room for 16", self.problems(usage=usage))

    def test_loads_that_wait_for_one_another_are_found(self):
        kernel = "measure_patch_kernelILNS0_5CodecE4E"
        chained = changed(kernel, r"(STRONG.SM) R\d+, \S+", r"\1 R100, [R100.64]")
        self.assertIn("maximum of an fp16 master: it needs", self.problems(chained))

    def test_a_product_that_does_not_fuse_is_found(self):
        unfused = changed("product_kernelILb0E", " FFMA ", " FMUL ")
        self.assertIn("fused multiply-adds", self.problems(unfused))

    def test_a_kernel_with_no_row_and_a_row_with_no_kernel_are_found(self):
        problems = self.problems(*(text.replace("decide_kernel", "other") for text in dumps()))
        self.assertIn("has no row", problems)
        self.assertIn("there is no decide_kernel", problems)
