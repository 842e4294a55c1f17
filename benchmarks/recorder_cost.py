"""What the recorder adds to a step that it does not save, on GPT-2's 148 tensors cut small.

Small tensors leave the optimizer little to do, so this is the worst case.
"""

import statistics
import tempfile
import time

import optbench
import torch

ROUNDS = 200


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        optimizers = []
        for records in (False, True):
            params = {str(index): torch.randn(64, 64) for index in range(148)}
            for param in params.values():
                param.grad = torch.randn_like(param)
            optimizers.append(torch.optim.AdamW(params.values(), fused=True))
            if records:
                optbench.record(optimizers[-1], params, folder, [10**9])
        rounds = []
        for _ in range(ROUNDS):
            times = []
            for optimizer in optimizers:
                start = time.perf_counter()
                optimizer.step()
                times.append(time.perf_counter() - start)
            rounds.append(times)
    added = statistics.median(recorded - plain for plain, recorded in rounds)
    ratio = statistics.median(recorded / plain for plain, recorded in rounds)
    print(f"{1e6 * added:.0f} microseconds more for a step, {ratio:.3f} times as long")


if __name__ == "__main__":
    main()
