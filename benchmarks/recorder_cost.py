"""What the recorder adds to a step that it does not save, and to one that it does.

The first is on GPT-2's 148 tensors cut small, which leave the optimizer little to do and so are the
worst case. The second is on large tensors, every element of which a saved step reads.
"""

import statistics
import tempfile
import time

import optbench
import torch


def compare(count: int, side: int, saves: bool, rounds: int) -> tuple[float, float]:
    """The seconds that the recorder adds to a step, and the ratio of the two times."""
    with tempfile.TemporaryDirectory() as folder:
        jobs = []
        for records in (False, True):
            params = {str(index): torch.randn(side, side) for index in range(count)}
            for param in params.values():
                param.grad = torch.randn_like(param)
            jobs.append((params, torch.optim.AdamW(params.values(), fused=True)))
            if records:
                optbench.record(jobs[-1][1], params, folder, rounds if saves else [10**9])
        pairs = []
        for _ in range(rounds):
            times = []
            for params, optimizer in jobs:
                start = time.perf_counter()
                if saves:
                    torch.nn.utils.clip_grad_norm_(params.values(), 1.0)
                optimizer.step()
                times.append(time.perf_counter() - start)
            pairs.append(times)
    added = statistics.median(recorded - plain for plain, recorded in pairs)
    return added, statistics.median(recorded / plain for plain, recorded in pairs)


def main() -> None:
    torch.set_num_threads(1)
    added, ratio = compare(148, 64, saves=False, rounds=200)
    print(f"not saved: {1e6 * added:.0f} microseconds more for a step, {ratio:.3f} times as long")
    added, ratio = compare(4, 1024, saves=True, rounds=9)
    print(f"saved: {1e9 * added / 2**22:.0f} ns more for an element, {ratio:.1f} times as long")


if __name__ == "__main__":
    main()
