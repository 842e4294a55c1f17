"""Holds every compiled CUDA kernel to what an H100's memory needs of it: the bytes of its formats
and no more, few enough instructions, and few enough registers. It counts; it measures no speed."""

import argparse
import functools
import json
import math
import re
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import sass
from kernel_rows import BRIEF, PRODUCTS, ROWS, Row
from sass import Code, Instruction

WARP = 32
# An H100 SXM: 132 multiprocessors at 1.755 GHz. A copy is taken to reach 3.0 of its 3.35 TB/s, and
# a kernel's budget is what lets it keep up with one.
CYCLES_PER_BYTE = 132 * 1.755e9 / 3.0e12
# Each unit of a multiprocessor: the threads that it serves in a cycle, and its instructions.
UNITS = {
    "issue": (128, ".*"),
    "logic": (64, "LOP3|SHF|PRMT|F?SEL|[IF]SETP|IADD3|VIADD.*|.*MNMX|LEA|F2FP|PLOP3|MOV|FCHK"),
    "double": (64, "DADD|DMUL|DFMA"),
    "shuffle": (32, "SHFL|REDUX"),
    "special": (16, "MUFU|F2F|F2I|I2F|FRND|BREV|FLO"),
}
# Assumed latencies in cycles: of the memory under load (600 ns), of L2, of L1 and shared memory,
# and between two instructions of a warp, each of which is taken to depend on the last.
MEMORY_LATENCY, L2_LATENCY, L1_LATENCY, ISSUE_LATENCY = 1050, 270, 30, 6
# A multiprocessor has four schedulers, each with its own registers.
SCHEDULERS, REGISTERS_PER_SCHEDULER, MOST_WARPS = 4, 16384, 64
# A kernel that moves next to nothing may take as long as a launch does, which is about 3 us.
LAUNCH_CYCLES = 5300
# The ordered product is bound by issue, so its share of the fp32 peak is at most that of the fused
# multiply-adds among its main loop's instructions.
LEAST_FUSED_SHARE = 2 / 3
PRODUCT_THREADS = 256
# Factors of the hashes in kernels/random.h, which mark the code of stochastic rounding.
HASH_FACTORS = ("0x7feb352d", "0x1ce4e5b9")


@dataclass(frozen=True)
class Count:
    kernel: str
    bytes_per_element: int
    instructions_per_element: float
    busiest_unit: str
    share_of_its_cycles: float  # that it needs while the memory moves the bytes
    registers: int
    resident_warps: int
    warps_needed: int  # on each multiprocessor, to keep the memory busy
    share_of_budget: float  # the larger of the unit's share, and needed over resident warps


def resident_warps(registers: int, threads: int) -> int:
    allotted = math.ceil(registers / 8) * 8 * WARP
    warps = min(SCHEDULERS * (REGISTERS_PER_SCHEDULER // allotted), MOST_WARPS)
    return warps - warps % (threads // WARP)


def is_group_access(instruction: Instruction) -> bool:
    """Whether it came from __ldca or __stwb; see kernels/cuda/packet.cuh."""
    return instruction.name.endswith(".STRONG.SM")


def is_access(instruction: Instruction) -> bool:
    return instruction.is_load or instruction.is_store


def is_call(instruction: Instruction) -> bool:
    """Calls are for a root or a quotient at the edge of the range."""
    return instruction.opcode == "CALL"


def latency(instruction: Instruction, loads_groups: bool) -> int:
    if instruction.opcode in ("LDS", "SHFL", "REDUX") or "CONSTANT" in instruction.name:
        return L1_LATENCY
    if not instruction.is_load:
        return 0
    return L2_LATENCY if loads_groups and not is_group_access(instruction) else MEMORY_LATENCY


def cycles_of(path: Code) -> int:
    """How long one warp takes. It runs on past a load until it needs the value."""
    loads_groups = any(map(is_group_access, path))
    now = 0
    ready: dict[int, int] = {}
    for instruction in path:
        written, read = instruction.registers
        now = max([now + ISSUE_LATENCY, *(ready.get(register, 0) for register in read)])
        ready.update(dict.fromkeys(written, now + latency(instruction, loads_groups)))
    return now


def splits_sectors(path: Code) -> bool:
    """Whether a thread has two groups that lie closer than a warp's groups take. Its neighbours'
    groups are then not adjacent to its own, and an instruction fills only part of each sector."""
    offsets: dict[int, set[int]] = {}  # from each address register, since it was last written
    for instruction in path:
        if is_group_access(instruction):
            base, offset = re.findall(r"\[R(\d+)\.64\+?(-?0x\w+)?\]", instruction.operands)[0]
            own, seen = int(offset or "0", 16), offsets.setdefault(int(base), set())
            if any(0 < abs(own - other) < WARP * instruction.width for other in seen):
                return True
            seen.add(own)
        for register in instruction.registers[0]:
            offsets.pop(register, None)
    return False


def path_of(row: Row, graph: sass.Graph) -> tuple[Code, int]:
    """The longest path that moves the row's bytes, and a thread's elements on it."""

    def avoids(instruction: Instruction) -> bool:
        draws = any(factor in instruction.operands for factor in HASH_FACTORS)
        return is_call(instruction) or (draws and row.rounds_to_nearest)

    is_data = is_group_access if row.cached is None else is_access
    paths = graph.longest_paths(is_data, row.trips, avoids)
    if row.is_general:
        whole = [path for (r, w), path in paths.items() if r > 0 and (w > 0) == (row.written > 0)]
        return max(whole, key=len, default=[]), row.elements
    most = max(paths, key=sum, default=(0, 0))
    read, written = (size / row.elements for size in most)
    if row.cached is not None:
        # The compiler may have unrolled the loop.
        unrolled = max(read // (row.read + row.cached), 1)
        is_right = row.read <= read // unrolled <= row.read + row.cached
        if is_right and round(written / unrolled) == row.written:
            return max(paths.values(), key=len), int(row.elements * unrolled)
    elif (read, written) in {(r.read, r.written) for r in ROWS if r.kernel == row.kernel}:
        return paths.get((row.read * row.elements, row.written * row.elements), []), row.elements
    raise ValueError(
        f"it reads {read:g} bytes and writes {written:g} for an element, and not {row.read} and "
        f"{row.written}"
    )


def count_row(row: Row, graph: sass.Graph, registers: int) -> Count:
    path, elements = path_of(row, graph)
    if not path:
        raise ValueError("no path moves its bytes in whole groups")
    if splits_sectors(path):
        raise ValueError("an access fills only part of its sectors")
    # The time that the memory takes for one thread's bytes, on its multiprocessor's share of it.
    cycles = (row.read + row.written) * elements * CYCLES_PER_BYTE
    opcodes = [instruction.opcode for instruction in path]
    shares = {
        unit: sum(opcodes.count(op) for op in set(opcodes) if re.fullmatch(pattern, op))
        / (rate * cycles)
        for unit, (rate, pattern) in UNITS.items()
    }
    busiest = max(shares, key=shares.__getitem__)
    # Little's law: as many warps must be under way as the memory serves while one of them runs.
    needed = math.ceil(cycles_of(path) / (WARP * cycles))
    resident = min(resident_warps(registers, row.threads), row.most_warps)
    return Count(
        row.title,
        row.read + row.written,
        round(len(path) / elements, 1),
        busiest,
        round(shares[busiest], 2),
        registers,
        resident,
        needed,
        round(max(shares[busiest], needed / resident), 2),
    )


def product_problems(graph: sass.Graph, registers: int) -> list[str]:
    def is_fused(instruction: Instruction) -> bool:
        return instruction.opcode == "FFMA"

    loop = graph.main_loop(is_fused)
    share = graph.count(loop, is_fused) / max(graph.count(loop, lambda _: True), 1)
    problems = []
    if share < LEAST_FUSED_SHARE:
        problems.append(f"only {share:.0%} of its main loop is fused multiply-adds")
    if resident_warps(registers, PRODUCT_THREADS) < SCHEDULERS * ISSUE_LATENCY:
        problems.append("its registers leave too few warps to issue in every cycle")
    return problems


def brief_problems(graph: sass.Graph, registers: int) -> list[str]:
    """Trips depend on the case, so an outer loop counts once, and an inner one not at all."""
    loops = graph.loops.values()
    inner = {block for body in loops if any(body < other for other in loops) for block in body}
    longest = graph.count(graph.next.keys() - inner, lambda _: True)
    problems = []
    if longest * ISSUE_LATENCY > LAUNCH_CYCLES:
        problems.append("its instructions would take longer than its launch")
    if resident_warps(registers, WARP) < MOST_WARPS / 2:
        problems.append("its registers would keep half of the warps from starting")
    return problems


@functools.cache
def judge_kernel(name: str, part: str, registers: int) -> tuple[list[Count], list[str]]:
    code = sass.parse(part)
    problems = [f"{name} spills"] if any(each.opcode in ("LDL", "STL") for each in code) else []
    graph = sass.Graph(code)
    if name in PRODUCTS or name in BRIEF:
        problems_of = product_problems if name in PRODUCTS else brief_problems
        problems += [f"{name}: {problem}" for problem in problems_of(graph, registers)]
    counts = []
    for row in (row for row in ROWS if row.kernel == name):
        try:
            counts.append(count := count_row(row, graph, registers))
        except ValueError as error:
            problems.append(f"{row.title}: {error}")
            continue
        if count.share_of_its_cycles > row.limit:
            problems.append(
                f"{row.title}: its {count.busiest_unit} instructions would take "
                f"{count.share_of_its_cycles} times as long as its memory traffic"
            )
        if count.warps_needed > row.limit * count.resident_warps:
            problems.append(
                f"{row.title}: it needs {count.warps_needed} warps to keep the memory busy, and "
                f"its {registers} registers leave room for {count.resident_warps}"
            )
    return counts, problems


def judge(listing: str, usage: str) -> tuple[list[Count], list[str]]:
    """`listing` is sm_90's code, and `usage` has the resources of every architecture's."""
    problems: list[str] = []
    registers = {}
    for architecture in usage.split("arch = ")[1:]:
        pattern = r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)"
        for mangled, count, *sizes in re.findall(pattern, architecture):
            problems += [f"{mangled} uses local memory"] if sizes != ["0", "0"] else []
            if architecture.split(maxsplit=1)[0] == "sm_90":
                registers[mangled] = int(count)
    missing = {row.kernel for row in ROWS} | {*PRODUCTS, *BRIEF}
    counts: list[Count] = []
    for mangled, part in sass.split_kernels(listing).items():
        name = next((name for name in missing if re.search(rf"\d{name}[EI]", mangled)), None)
        if name is None or mangled not in registers:
            problems.append(f"{mangled} has no row, or no resources listed")
            continue
        missing.remove(name)
        own_counts, own_problems = judge_kernel(name, part, registers[mangled])
        counts += own_counts
        problems += own_problems
    problems += [f"there is no {name}" for name in sorted(missing)]
    titles = [row.title for row in ROWS]
    return sorted(counts, key=lambda count: titles.index(count.kernel)), problems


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
