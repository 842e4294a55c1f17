"""Reads cuobjdump's listing of CUDA machine code, and finds the longest paths through a kernel."""

import functools
import graphlib
import re
from collections.abc import Callable
from dataclasses import dataclass

INSTRUCTION_BYTES = 16


@dataclass(frozen=True)
class Instruction:
    predicate: str
    name: str  # with its modifiers, as in LDG.E.128
    operands: str

    @functools.cached_property
    def opcode(self) -> str:
        return self.name.partition(".")[0]

    @property
    def is_load(self) -> bool:
        return self.opcode in ("LD", "LDG")

    @property
    def is_store(self) -> bool:
        return self.opcode in ("ST", "STG")

    @property
    def width(self) -> int:
        """The bytes that a load or a store moves for each thread."""
        bits = re.search(r"\.[US]?(8|16|64|128)\b", self.name)
        return int(bits[1]) // 8 if bits else 4

    @functools.cached_property
    def registers(self) -> tuple[list[int], list[int]]:
        """Those that it writes and reads. Of a wide operand, only a load's has all its numbers."""
        numbers = [int(number) for number in re.findall(r"\bR(\d+)", self.operands)]
        if not re.match(r"(PT, )?R\d", self.operands):
            return [], numbers
        count = max(self.width // 4, 1) if self.opcode.startswith("LD") else 1
        return list(range(numbers[0], numbers[0] + count)), numbers[1:]


Code = list[Instruction]
# The bytes that a thread reads and writes.
Moved = tuple[int, int]
# A path's first block, and the rest of it.
Path = tuple[int, "Path"] | None


def split_kernels(listing: str) -> dict[str, str]:
    """Each kernel's part of the listing, by its mangled name."""
    return {part.split(maxsplit=1)[0]: part for part in listing.split("Function : ")[1:]}


def parse(part: str) -> Code:
    lines = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(@\S+ )?([A-Z][\w.]*) *([^;]*);", part)
    return [Instruction(*line) for line in lines]


def successors(code: Code, index: int) -> list[int]:
    instruction = code[index]
    # BRA.DIV is taken only by a warp that has diverged at a shuffle.
    if instruction.opcode not in ("BRA", "EXIT") or ".DIV" in instruction.name:
        return [index + 1]
    goes_on = [index + 1] if instruction.predicate or "," in instruction.operands else []
    if instruction.opcode == "EXIT":
        return goes_on
    return [*goes_on, int(instruction.operands.split()[-1], 16) // INSTRUCTION_BYTES]


class Graph:
    """A kernel's basic blocks, each under the index of its first instruction."""

    def __init__(self, code: Code):
        jumps = [i for i, each in enumerate(code[:-1]) if each.opcode in ("BRA", "EXIT")]
        starts = sorted(
            {0, *(i + 1 for i in jumps), *(t for i in jumps for t in successors(code, i))}
        )
        ends = [*starts[1:], len(code)]
        self.blocks = {start: code[start:end] for start, end in zip(starts, ends, strict=True)}
        self.next: dict[int, list[int]] = {}
        # By its first block, each loop's blocks, among them those of the loops within it.
        self.loops: dict[int, set[int]] = {}
        back_edges = self._search(code)
        before: dict[int, list[int]] = {block: [] for block in self.next}
        for block, targets in self.next.items():
            for target in targets:
                before[target].append(block)
        for last, head in back_edges:
            body, reached = self.loops.setdefault(head, {head}), [last]
            while reached:
                if (block := reached.pop()) not in body:
                    body.add(block)
                    reached += before[block]
        # A jump back becomes a jump to wherever its loop is left, which leaves no cycle.
        for last, head in back_edges:
            self.next[last].remove(head)
        for last, head in back_edges:
            body = self.loops[head]
            self.next[last] = sorted(
                {*self.next[last], *(t for b in body for t in self.next[b] if t not in body)}
            )

    def _search(self, code: Code) -> list[tuple[int, int]]:
        """Fills in `next` for the blocks that can be reached, and gives the jumps back."""
        back_edges = []
        unvisited: dict[int, list[int]] = {}  # for each block of the current path, its targets

        def enter(block: int) -> None:
            self.next[block] = sorted(set(successors(code, block + len(self.blocks[block]) - 1)))
            unvisited[block] = list(self.next[block])

        enter(0)
        while unvisited:
            block = next(reversed(unvisited))
            if not unvisited[block]:
                del unvisited[block]
            elif (target := unvisited[block].pop()) in unvisited:
                back_edges.append((block, target))
            elif target not in self.next:
                enter(target)
        return back_edges

    def count(self, blocks: set[int], wanted: Callable[[Instruction], bool]) -> int:
        return sum(wanted(each) for block in blocks for each in self.blocks[block])

    def main_loop(self, is_wanted: Callable[[Instruction], bool]) -> set[int]:
        """Of the innermost loops that have wanted instructions, the one that has the most."""
        loops = [body for body in self.loops.values() if self.count(body, is_wanted)]
        innermost = [body for body in loops if not any(other < body for other in loops)]
        return max(innermost, key=lambda body: self.count(body, is_wanted), default=set())

    def longest_paths(
        self,
        is_data: Callable[[Instruction], bool],
        trips: int,
        avoids: Callable[[Instruction], bool],
    ) -> dict[Moved, Code]:
        """For each amount of data that a thread can move, the longest way to an exit.

        A path goes round the main loop `trips` times. It enters no loop beside that one, and no
        block that has an instruction to avoid."""
        main = self.main_loop(is_data)
        banned = {b for body in self.loops.values() if not (main and main <= body) for b in body}
        banned |= {block for block in self.next if self.count({block}, avoids)}
        # From each block on: the path's length, and the path.
        best: dict[int, dict[Moved, tuple[int, Path]]] = {}
        for block in graphlib.TopologicalSorter(self.next).static_order():
            best[block] = {}
            if block in banned:
                continue
            code, times = self.blocks[block], trips if block in main else 1
            read = times * sum(each.width for each in code if each.is_load and is_data(each))
            written = times * sum(each.width for each in code if each.is_store and is_data(each))
            rests = [best[target] for target in self.next[block]]
            if code[-1].opcode == "EXIT" or (not rests and block in main):
                rests.append({(0, 0): (0, None)})
            for rest in rests:
                for (later_read, later_written), (later_length, path) in rest.items():
                    moved = (read + later_read, written + later_written)
                    length = times * len(code) + later_length
                    if length > best[block].get(moved, (0,))[0]:
                        best[block][moved] = (length, (block, path))
        return {moved: self._unroll(path, main, trips) for moved, (_, path) in best[0].items()}

    def _unroll(self, path: Path, main: set[int], trips: int) -> Code:
        before: Code = []
        within: Code = []
        after: Code = []
        while path is not None:
            block, path = path
            (within if block in main else after if within else before).extend(self.blocks[block])
        return before + within * trips + after
