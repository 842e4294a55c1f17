"""Numbers that cover every element of a tensor, taken a piece at a time to bound the memory."""

import math

import torch
from torch import Tensor

_ROW = 256


def piece_length(values: Tensor) -> int:
    """On a CPU a piece fits in the cache; on a GPU it is large enough to hide a launch's cost."""
    return 1 << 16 if values.is_cpu else 1 << 21


def pieces_of(values: Tensor) -> tuple[Tensor, ...]:
    """Cuts a tensor into pieces, all but the last a whole number of blocks."""
    return tuple(values.reshape(-1).split(piece_length(values)))


def sum_of_squares(values: Tensor) -> float:
    """The sum of the squares, accumulated in double."""
    doubles = (piece.double() for piece in pieces_of(values))
    return float(sum(torch.dot(piece, piece) for piece in doubles))


def error_of_torch_norm(values: Tensor, exact_squares: float) -> float:
    """The square of PyTorch's own norm of the values, less their exact sum of squares.

    On a CPU, PyTorch adds all squares into a few fp32 sums, which lose the small terms once they
    have grown: the norm of 39 million values is 0.3% low. A GPU adds them in a tree, and loses
    next to nothing.
    """
    is_summed_in_fp32 = values.dtype in (torch.float32, torch.bfloat16, torch.float16)
    if not values.is_cpu or not is_summed_in_fp32 or values.numel() <= piece_length(values):
        return 0
    norm = float(torch.linalg.vector_norm(values.detach(), dtype=torch.float32))
    error = norm * norm - exact_squares
    return error if math.isfinite(error) else 0


def count_non_finite(values: Tensor) -> int:
    # A sum is several times faster than isfinite, and is finite only if every value is.
    if values.sum().isfinite():
        return 0
    return int(sum((~piece.isfinite()).sum() for piece in pieces_of(values)))


def digest(values: Tensor) -> str:
    """A checksum of the values as fp32, in which each row of 256 has its own odd multiplier, so
    that it also changes when values are moved. Integer sums are the same on every device."""
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    rows = 0
    for piece in pieces_of(values):
        bits = piece.float().contiguous().view(torch.int32)
        sums = torch.nn.functional.pad(bits, (0, -len(bits) % _ROW)).view(-1, _ROW).sum(dim=1)
        numbers = torch.arange(rows, rows + len(sums), device=values.device)
        total += (sums * (2 * numbers + 1)).sum()
        rows += len(sums)
    return f"{int(total) % (1 << 64):016x}"


def sparse_terms(tensors: list[Tensor]) -> dict[str, float]:
    """A sparse tensor may list an element many times, and PyTorch adds each listing with its own
    rounding. Gives the most listings of an element, and the largest sum of their magnitudes."""
    terms = magnitude = 0.0
    for tensor in tensors:
        indices, values = tensor._indices(), tensor._values().detach().abs().double()
        if values.numel():
            terms += float(indices.unique(dim=1, return_counts=True)[1].max())
            summed = torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=False)
            magnitude += float(summed.coalesce().values().max())
    return {"terms": terms, "magnitude": magnitude}
