"""What each CUDA kernel must move, for machine_code.py. A kernel with no row here fails."""

from dataclasses import dataclass, replace

# The most that a kernel's share of its budget may be: it must reach 0.9 of a copy's speed. A row
# with a higher limit is of a kernel that misses this, and only keeps it from getting worse.
LIMIT = 1 / 0.9


@dataclass(frozen=True)
class Row:
    """One way through a kernel whose speed should be the memory's."""

    kernel: str  # the start of its mangled name, after the namespaces
    title: str
    # For each element, as lib/bench/traffic.cpp counts them.
    read: int
    written: int
    # A thread's elements, its trips round the main loop, and the threads of a block.
    elements: int = 32
    trips: int = 4
    threads: int = 128
    most_warps: int = 64  # that its launch gives a multiprocessor
    limit: float = LIMIT
    # It switches on its formats. Its longest path is then held to the bytes of narrow ones.
    is_general: bool = False
    rounds_to_nearest: bool = False  # the path must draw no random numbers
    # For a kernel that takes one element at a time: the bytes of scales and such that it also
    # loads for each, which are in a cache. None for a kernel that moves groups of elements.
    cached: int | None = None


@dataclass(frozen=True)
class Hot:
    """A hot variant. Under per-tensor scales, its measuring pass reads `measured` bytes."""

    title: str
    read: int
    written: int
    measured: int = 0

    def rows(self, number: int) -> list[Row]:
        update = Row(f"update_kernelILi{number}E", self.title, self.read, self.written)
        measure = Row(
            f"measure_kernelILi{number}E",
            f"{self.title}, measuring pass",
            self.measured,
            0,
            trips=2,
        )
        return [update, measure] if self.measured else [update]


@dataclass(frozen=True)
class General:
    """A general variant, under bf16 parameters and gradients and moments of one byte. The limits
    are for nearest rounding, for stochastic rounding, and for the measuring pass."""

    rule: str
    moments: int
    limits: tuple[float, float, float]

    def rows(self, number: int) -> list[Row]:
        title = f"{self.rule}, general with {self.moments} moments"
        # With an fp32 master.
        moved = 6 + self.moments
        update = Row(f"update_kernelILi{number}E", title, moved, moved, is_general=True)
        # With an fp16 master, which takes the longest path.
        measure = Row(f"measure_kernelILi{number}E", title, 4 + self.moments, 0, is_general=True)
        return [
            replace(
                update, title=f"{title}, nearest", rounds_to_nearest=True, limit=self.limits[0]
            ),
            replace(update, title=f"{title}, stochastic", limit=self.limits[1]),
            replace(measure, title=f"{title}, measuring pass", limit=self.limits[2]),
        ]


def patch(kernel: str, title: str, read: int, written: int) -> Row:
    return Row(kernel, title, read, written, trips=1, threads=512)


def piece(kernel: str, title: str, read: int, written: int, limit: float = LIMIT) -> Row:
    """Of a rank's share of 2^25 elements."""
    return Row(kernel, title, read, written, trips=8, threads=256, limit=limit)


def scalar(kernel: str, title: str, read: int, written: int, cached: int, limit: float) -> Row:
    return Row(kernel, title, read, written, trips=32, threads=256, limit=limit, cached=cached)


FP32, BF16, FP16, SCALED_FP16 = (f"ILNS0_5CodecE{codec}E" for codec in range(1, 5))

# In the order of kernels/cuda/variants.h. A title has the formats of the parameter, the gradient,
# the master and the moments.
VARIANTS: list[Hot | General] = [
    Hot("all fp32", 16, 12),
    Hot("bf16, fp32, fp32, fp32", 16, 14),
    Hot("bf16, bf16, fp32, fp32", 14, 14),
    Hot("bf16, fp32, fp32, bf16", 12, 10),
    Hot("bf16, bf16, fp32, bf16", 10, 10),
    Hot("bf16, bf16, none, bf16", 8, 6),
    Hot("bf16, bf16, fp32, bf16, stochastic", 10, 10),
    Hot("bf16, bf16, none, bf16, stochastic", 8, 6),
    Hot("bf16, fp32, remainder, fp32", 16, 12),
    Hot("bf16, bf16, remainder, bf16", 10, 8),
    Hot("bf16, bf16, fp32, fp8 in blocks", 8, 8),
    Hot("bf16, bf16, fp32, 8bit", 8, 8),
    Hot("bf16, fp32, kahan, fp32", 16, 12),
    Hot("bf16, bf16, kahan, bf16", 10, 8),
    General("Adam", 2, (2, 2.5, 2.5)),
    General("Adam", 3, (2.5, 3, 3)),
    Hot("SGD, all fp32", 12, 8),
    Hot("SGD, bf16, fp32, fp32, fp32", 12, 10),
    General("SGD", 0, (LIMIT, LIMIT, LIMIT)),
    General("SGD", 1, (1.5, 1.5, 2)),
    Hot("Lion, all fp32", 12, 8),
    Hot("Lion, bf16, fp32, fp32, fp32", 12, 10),
    Hot("Lion, bf16, bf16, fp32, fp32", 10, 10),
    Hot("Lion, bf16, bf16, fp32, bf16", 8, 8),
    General("Lion", 1, (1.5, 1.5, 2)),
    Hot("Muon's first pass, all fp32", 12, 8),
    Hot("Muon's second pass, bf16, fp32, fp32", 8, 6),
    General("Muon", 0, (LIMIT, LIMIT, LIMIT)),
    General("Muon", 1, (1.5, 1.5, 2)),
    Hot("Adafactor's second pass, all fp32", 8, 4),
    Hot("Adafactor's second pass, bf16, fp32, fp32", 8, 6),
    General("Adafactor", 0, (LIMIT, 1.5, 2)),
    General("Adafactor", 1, (1.5, 2, 2.5)),
    Hot("fp8, fp32, fp32, fp32", 16, 12),
    Hot("fp8, bf16, fp32, fp32", 14, 12),
    Hot("fp8, fp32, fp32, bf16", 12, 8),
    Hot("fp8, bf16, fp32, bf16", 10, 8),
    Hot("bf16, fp32, fp32, fp16 per tensor", 12, 10, measured=8),
    Hot("bf16, bf16, fp32, fp16 per tensor", 10, 10, measured=6),
    Hot("bf16, fp32, fp32, fp8 per tensor", 10, 8, measured=6),
    Hot("bf16, bf16, fp32, fp8 per tensor", 8, 8, measured=4),
    Hot("fp32, fp32, none, fp8 in blocks", 10, 6),
    Hot("bf16, fp32, fp32, fp8 in blocks", 10, 8),
    Hot("bf16, bf16, fp32, fp8 in blocks, stochastic", 8, 8),
    Hot("fp32, fp32, none, 8bit", 10, 6),
    Hot("bf16, fp32, fp32, 8bit", 10, 8),
    Hot("bf16, bf16, kahan, 8bit", 8, 6),
]

ROWS = [
    *(row for number, variant in enumerate(VARIANTS) for row in variant.rows(number)),
    patch(f"cast_patch_kernel{FP32}", "FP8 cast of an fp32 master", 4, 1),
    patch(f"cast_patch_kernel{SCALED_FP16}", "FP8 cast of an fp16 master", 2, 1),
    patch(f"measure_patch_kernel{FP32}", "maximum of an fp32 master", 4, 0),
    patch(f"measure_patch_kernel{SCALED_FP16}", "maximum of an fp16 master", 2, 0),
    # A warp has eight chunks of a model of 2^27 elements.
    Row("rounded_sum_kernel", "norm of fp32", 4, 0, elements=256, trips=8, threads=256),
    Row("rounded_sum_kernel", "norm of bf16 or fp16", 2, 0, elements=256, trips=8, threads=256),
    piece(f"accumulate_kernel{FP32}", "sum of fp32 gradients", 8, 4),
    piece(f"accumulate_kernel{BF16}", "sum of bf16 gradients", 4, 2),
    piece(f"accumulate_kernel{FP16}", "sum of fp16 gradients", 4, 2),
    piece(f"quantise_shard_kernel{FP32}", "FP8 cast of a piece of an fp32 master", 4, 1),
    piece(f"quantise_shard_kernel{SCALED_FP16}", "FP8 cast of a piece of an fp16 master", 2, 1, 2),
    piece(f"measure_shard_kernel{FP32}", "maxima of a piece of an fp32 master", 4, 0, 1.5),
    piece(f"measure_shard_kernel{SCALED_FP16}", "maxima of a piece of an fp16 master", 2, 0, 3),
    scalar("line_sums_kernel", "Adafactor's sums", 4, 4, 10, 6),
    # The order of its sum leaves it 4,096 threads, which is a warp for each multiprocessor.
    replace(scalar("square_lanes_kernel", "Muon's norm", 4, 0, 0, 16), most_warps=1),
    replace(
        scalar("cast_matrix_kernelILNS0_10MatrixPassE1E", "Muon's cast to bf16", 4, 2, 8, 3),
        elements=1,
        trips=1,
    ),
    replace(
        scalar("cast_matrix_kernelILNS0_10MatrixPassE2E", "Muon's cast from bf16", 2, 4, 0, 2),
        elements=1,
        trips=1,
    ),
]

# These are bound by arithmetic.
PRODUCTS = ["product_kernelILb0E", "product_kernelILb1E"]

# These move next to nothing. The exact sum does so in all but about one step in 100,000.
BRIEF = [
    "advance_scales_kernel",
    "decide_kernel",
    "exact_sum_kernel",
    "fold_lanes_kernel",
    "scale_shard_kernel",
]
