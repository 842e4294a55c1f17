"""What `optbench watch` costs a fine-tune of distilgpt2: in bits, time and memory.

python benchmarks/watch_cost.py build/bin/optbench

Two processes run the same job, one of them watched, and take their steps in turn. So each pair of
times is from the same second of the machine. The job has clipping and fused AdamW, and takes 2 rows
of 64 tokens a step.
"""

import hashlib
import resource
import statistics
import subprocess
import sys
import tempfile
import time

RECORDED = 3
PAIRS = 100
ROWS, TOKENS = 2, 64


def job() -> None:
    """Takes a step for each line of its input, and answers with the seconds that it took."""
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    for _ in sys.stdin:
        batch = torch.randint(model.config.vocab_size, (ROWS, TOKENS))
        start = time.perf_counter()
        model(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(time.perf_counter() - start, flush=True)
    peak, bits = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, hashlib.sha256()
    for param in model.parameters():
        bits.update(param.detach().numpy().data)
    print(peak, bits.hexdigest(), flush=True)


def step(process: "subprocess.Popen[str]") -> float:
    if process.stdin is None or process.stdout is None:
        raise ValueError("the job has no pipes")
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def main(program: str) -> None:
    plain = [sys.executable, __file__]
    with tempfile.TemporaryDirectory() as folder:
        options = ["--trace", f"{folder}/trace", "--json", f"{folder}/report.json"]
        watched = [program, "watch", *options, "--steps", f"1-{RECORDED}", "--", *plain]
        jobs = [
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            for command in (plain, watched)
        ]
        pairs = []
        for turn in range(RECORDED + PAIRS):
            # Each goes first in every other pair, since the second finds the caches cold.
            order = 1 if turn % 2 else -1
            pairs.append([step(process) for process in jobs[::order]][::order])
        ends = [process.communicate()[0].split() for process in jobs]
    ratios = sorted(watched / plain for plain, watched in pairs[RECORDED:])
    # The ranks of the order statistics that bound a median with 95% confidence.
    reach = round(0.98 * PAIRS**0.5)
    low, high = ratios[PAIRS // 2 - reach], ratios[PAIRS // 2 + reach]
    peaks = [int(end[0]) / 1024 for end in ends]
    print(f"verdict: {jobs[1].returncode}; the same final bits: {ends[0][1] == ends[1][1]}")
    print(f"a plain step: {statistics.median(plain for plain, _ in pairs):.3f} s")
    print(f"not recorded: {statistics.median(ratios):.4f} times as long ({low:.4f} to {high:.4f})")
    print(f"recorded: {pairs[RECORDED - 1][1] / pairs[RECORDED - 1][0]:.1f} times as long")
    print(f"peak memory: {peaks[0]:.0f} MiB plain, and {peaks[1] - peaks[0]:.0f} MiB more watched")


if __name__ == "__main__":
    main(sys.argv[1]) if sys.argv[1:] else job()
