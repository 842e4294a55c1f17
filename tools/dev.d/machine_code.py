"""Checks the compiled CUDA kernels, which needs no GPU: no local memory, 16-byte accesses, and
few enough instructions for an H100's memory to be the limit. It counts; it measures no speed."""

import argparse
import json
import re
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

# An H100 SXM: 132 multiprocessors at 1.755 GHz, and 3.35 TB/s. In a cycle, each issues for 128
# threads, but does special functions and most conversions for only 16.
CYCLES_PER_BYTE = 132 * 1.755e9 / 3.35e12
INSTRUCTIONS_PER_BYTE = 128 * CYCLES_PER_BYTE
SLOW_PER_BYTE = 16 * CYCLES_PER_BYTE
SLOW = ("MUFU", "F2F.", "F2I", "I2F", "FRND")
# The only inner loop is a block's maximum over up to 16 lanes.
INNER_TRIPS = 4
# The ordered product is bound by issue, so its share of the fp32 peak is at most that of the fused
# multiply-adds among its main loop's instructions.
LEAST_FUSED_SHARE = 2 / 3

# The table of kernels/variants.h. A hot variant has its parameter, gradient, master and moments, a
# thread's elements, and the bytes that each moves. A general one is None.
VARIANTS = [
    ("all fp32", 4, 28),
    ("bf16, fp32, fp32, fp32", 8, 30),
    ("bf16, bf16, fp32, fp32", 8, 28),
    ("bf16, fp32, fp32, bf16", 8, 22),
    ("bf16, bf16, fp32, bf16", 8, 20),
    ("bf16, fp32, remainder, fp32", 8, 28),
    ("bf16, bf16, remainder, bf16", 8, 18),
    ("bf16, bf16, fp32, fp8 in blocks", 16, 16),
    ("bf16, bf16, fp32, 8bit", 16, 16),
    ("bf16, fp32, kahan, fp32", 8, 28),
    ("bf16, bf16, kahan, bf16", 8, 18),
    None,
    None,
    ("SGD, all fp32", 4, 20),
    ("SGD, bf16, fp32, fp32, fp32", 8, 22),
    None,
    None,
    ("Lion, all fp32", 4, 20),
    ("Lion, bf16, fp32, fp32, fp32", 8, 22),
    ("Lion, bf16, bf16, fp32, fp32", 8, 20),
    ("Lion, bf16, bf16, fp32, bf16", 8, 16),
    None,
    ("Muon's first pass, all fp32", 4, 20),
    ("Muon's second pass, bf16, fp32, fp32", 8, 14),
    None,
    None,
    ("Adafactor's second pass, all fp32", 4, 12),
    ("Adafactor's second pass, bf16, fp32, fp32", 8, 14),
    None,
    None,
]


@dataclass(frozen=True)
class Instruction:
    name: str
    is_conditional: bool
    target: int | None  # of a branch, as an index

    @property
    def is_wide(self) -> bool:
        return self.name.startswith(("LDG", "STG")) and ".128" in self.name


@dataclass(frozen=True)
class Count:
    formats: str
    bytes_per_element: float
    instructions_per_element: float
    share_of_issue_budget: float
    share_of_slow_unit_budget: float


def parse(listing: str) -> dict[str, list[Instruction]]:
    kernels = {}
    for part in listing.split("Function : ")[1:]:
        lines = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(@\S+ )?([A-Z][\w.]*)([^;]*);", part)
        kernels[part.split()[0]] = [
            Instruction(
                name,
                bool(predicate) or "," in operands,
                int(operands.split()[-1], 16) // 16 if name.split(".")[0] == "BRA" else None,
            )
            for predicate, name, operands in lines
        ]
    return kernels


def longest_path(code: list[Instruction], first: int, last: int) -> list[Instruction]:
    """Through a loop's body, with no call: those are for a root or quotient at the range's edge."""
    paths: dict[int, list[Instruction]] = {first: []}
    for index in range(first, last):
        instruction = code[index]
        if index not in paths or instruction.name.startswith("CALL"):
            continue
        path, target = [*paths.pop(index), instruction], instruction.target
        successors = [index + 1] if target is None or instruction.is_conditional else []
        if target is not None and target > index:
            successors.append(target)
        elif target is not None:
            path += code[target : index + 1] * (INNER_TRIPS - 1)
        for successor in successors:
            if len(path) > len(paths.get(successor, [])):
                paths[successor] = path
    return [*paths[last], code[last]] if last in paths else []


def main_loop(code: list[Instruction]) -> list[Instruction]:
    """The first that has a wide access, which is the one for whole, aligned tiles."""
    for last, instruction in enumerate(code):
        first = instruction.target
        if first is not None and first <= last and any(i.is_wide for i in code[first:last]):
            return longest_path(code, first, last)
    return []


def count_variant(
    code: list[Instruction], variant: tuple[str, int, int], problems: list[str]
) -> Count:
    formats, width, expected = variant
    path = main_loop(code)
    moved = 16 * sum(instruction.is_wide for instruction in path) / width
    slow = sum(instruction.name.startswith(SLOW) for instruction in path)
    count = Count(
        formats,
        moved,
        round(len(path) / width, 1),
        round(len(path) / width / (expected * INSTRUCTIONS_PER_BYTE), 2),
        round(slow / width / (expected * SLOW_PER_BYTE), 2),
    )
    if moved != expected:
        problems.append(f"{formats}: {moved:g} of an element's {expected} bytes move 16 at a time")
    if max(count.share_of_issue_budget, count.share_of_slow_unit_budget) > 1:
        problems.append(f"{formats}: its instructions would take longer than its memory traffic")
    return count


def fused_share(code: list[Instruction]) -> float:
    """Of the instructions in a kernel's longest loop."""
    loops = [code[i.target : last + 1] for last, i in enumerate(code) if i.target is not None]
    body = max(loops, key=len, default=[])
    return sum(instruction.name == "FFMA" for instruction in body) / max(len(body), 1)


def product_problems(kernels: dict[str, list[Instruction]]) -> list[str]:
    shares = {name: fused_share(code) for name, code in kernels.items() if "product_kernel" in name}
    if not shares:
        return ["there is no product kernel"]
    return [
        f"{name}: only {share:.0%} of its main loop is fused multiply-adds"
        for name, share in shares.items()
        if share < LEAST_FUSED_SHARE
    ]


def judge(listing: str, usage: str) -> tuple[list[Count], list[str]]:
    """`listing` is sm_90's code, and `usage` has the resources of every architecture's."""
    kernels = parse(listing)
    resources = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", usage)
    problems = [f"{name} uses local memory" for name, *sizes in resources if sizes != ["0", "0"]]
    problems += [
        f"{name} has no resources listed" for name in kernels.keys() - {r[0] for r in resources}
    ]
    problems += product_problems(kernels)
    updates = {}
    for name, code in kernels.items():
        if any(instruction.name.startswith(("LDL", "STL")) for instruction in code):
            problems.append(f"{name} spills")
        if re.search("(update|measure|rounded_sum)_kernel", name) and not any(
            i.is_wide for i in code
        ):
            problems.append(f"{name} has no 16-byte access")
        if match := re.search(r"update_kernelILi(\d+)E", name):
            updates[int(match[1])] = code
    if sorted(updates) != list(range(len(VARIANTS))):
        return [], [*problems, f"the update kernels are {sorted(updates)}, not those of VARIANTS"]
    return [count_variant(updates[i], v, problems) for i, v in enumerate(VARIANTS) if v], problems


def dump(cuobjdump: Path, library: Path) -> tuple[str, str]:
    def run(*options: str) -> str:
        return subprocess.run(
            [cuobjdump, *options, library],
            env={"PATH": str(cuobjdump.parent)},  # where it looks for nvdisasm
            check=True,
            stdout=subprocess.PIPE,
            text=True,
        ).stdout

    return run("-sass", "-arch", "sm_90"), run("-res-usage")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cuobjdump", type=Path)
    parser.add_argument("library", type=Path)
    arguments = parser.parse_args()
    counts, problems = judge(*dump(arguments.cuobjdump, arguments.library))
    report = {"architecture": "sm_90", "measured": False, "kernels": [asdict(c) for c in counts]}
    print(json.dumps(report, indent=1))
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
