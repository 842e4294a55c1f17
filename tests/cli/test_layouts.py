"""Layouts give one rank's bits, on threads and under mpirun."""

import json
import operator
from collections import defaultdict

from harness import ROOT, SMALL, CommandTest
from mpi_jobs import JobTest, digests, mpirun

NINE = {
    (1, 1, 1),
    (1, 2, 1),
    (2, 1, 1),
    (8, 1, 1),
    (2, 4, 1),
    (4, 2, 1),
    (1, 1, 8),
    (2, 1, 4),
    (2, 2, 2),
}
LAYOUT_AXES = {
    *("tp", "cp", "dp", "pp", "ep", "world", "use_distributed_optimizer", "ddp_bucket_size"),
    *("sequence_parallel", "overlap_param_gather", "threads"),
}


def assert_one_digest_for_each_format(test, report):
    """Blocks that tp cuts, of FP8 state or of Muon's matrices, are the declared exceptions; they
    must still agree for each tp."""
    found, layouts = defaultdict(set), defaultdict(set)
    for case in report["cases"]:
        config, exceptions = case["config"], " ".join(case.get("exceptions", []))
        test.assertEqual(case["status"], "pass", case["id"])
        if case["digest"] is None or "summation bound" in exceptions:
            continue
        formats = json.dumps(
            {key: config[key] for key in config.keys() - LAYOUT_AXES}, sort_keys=True
        )
        if exceptions:
            has_blocks = config["exp_avg_dtype"] == "fp8" or config["muon_tp_mode"] == "blockwise"
            test.assertTrue(has_blocks and config["tp"] > 1, case["id"])
        found[formats, config["tp"] if exceptions else 1].add(case["digest"])
        layouts[formats].add((config["tp"], config["cp"], config["dp"]))
    test.assertEqual([key for key, seen in found.items() if len(seen) > 1], [])
    on_all = [json.loads(formats)["optimizer"] for formats, seen in layouts.items() if seen >= NINE]
    test.assertCountEqual(on_all, ["adam", "adam", "adam", "muon", "adafactor", "sgd", "lion"])


class Threads(CommandTest):
    def test_the_nine_layouts_give_one_digest_for_each_format(self):
        assert_one_digest_for_each_format(self, self.report("topology"))

    def test_sixty_four_ranks_equal_one(self):
        arguments = ("--steps", "3", "--microbatches", "8", "--use-distributed-optimizer")
        (many,) = self.report(*arguments, "--tp", "8", "--world", "64")["cases"]
        self.assertEqual((many["config"]["dp"], many["tested"]["communicator"]), (8, "threads"))
        self.assertEqual(many["digest"], self.report(*arguments[:4])["cases"][0]["digest"])

    def test_a_repro_line_gives_its_case_again(self):
        case = self.report("--dp", "2,4", *SMALL)["cases"][0]
        again = json.loads(self.shell(f"{case['repro']} --json -").stdout)["cases"][0]
        for key in ("id", "digest", "config"):
            self.assertEqual(again[key], case[key])

    def test_bad_options_are_refused_by_name(self):
        for arguments, cause in [
            (("--tp", "3"), "c_attn.weight"),
            (("--timeout", "soon"), "--timeout"),
            (("--timeout", "0"), "--timeout"),
            (("--dp", "2000"), "threads can stand for 1,024"),
            (("--comm", "mip"), "auto, threads, mpi, nccl"),
            (("--checkpoint-dir", "absent"), "not a folder"),
        ]:
            self.assertIn(cause, self.optbench("run", *arguments, status=2).stderr)

    def test_nccl_outside_a_launcher_never_falls_back(self):
        flags = ("--model", "300", "--dp", "2", "--backend", "cpu", "--comm", "nccl")
        done = self.optbench("run", *flags, "--json", "-", status=3)
        report = json.loads(done.stdout)
        self.assertIn("cannot use NCCL", report["cases"][0]["reason"])
        self.assertIsNone(report["environment"].get("mpi"))
        alone = self.optbench("run", "--model", "300", "--steps", "2", "--comm", "nccl")
        self.assertIn("NCCL's collectives are not tested", alone.stderr)

    def test_plan_covers_every_rank_of_a_large_job(self):
        layout = ("--model", "llama3-70b", "--tp", "8", "--pp", "8", "--world", "4096")
        done = self.optbench("plan", *layout, "--use-distributed-optimizer", "--json", "-")
        (case,) = json.loads(done.stdout)["cases"]
        self.assertEqual(case["ownership"]["elements"], 70_553_706_496)
        self.assertEqual(len(case["ranks"]["peak_bytes"]), 4096)
        self.assertEqual(max(case["ranks"]["peak_bytes"]), case["metrics"]["peak_bytes"])
        self.assertIn("exactly one owner", done.stderr)
        self.assertEqual(list(self.folder.iterdir()), [])

    def test_a_plan_is_still_that_of_version_1(self):
        (sample,) = json.loads((ROOT / "tests/data/plan-v1.json").read_text())["cases"]
        layout = ("--tp", "2", "--dp", "2", "--pp", "2", "--use-distributed-optimizer")
        (case,) = json.loads(self.optbench("plan", *layout, "--json", "-").stdout)["cases"]
        # Version 1's ordered sum had room for a copy of the rank's own slice, which it now adds to
        # in place. These are the bytes of that slice in each of the two stages.
        own_slices = [12288] * 4 + [11008] * 4
        for key in ("scratch_bytes", "peak_bytes"):
            sample["metrics"][key] -= own_slices[0]
            sample["ranks"][key] = list(map(operator.sub, sample["ranks"][key], own_slices))
        for key in sample.keys() - {"config"}:
            self.assertEqual(case[key], sample[key], key)


class Mpi(JobTest):
    def test_every_layout_gives_the_digest_that_it_gives_on_threads(self):
        report = self.job(8, "topology", "reshard")
        self.assertEqual(digests(report), digests(self.report("topology", "reshard")))
        self.assertEqual(report["environment"]["processes"], 8)
        self.assertEqual({c["tested"]["communicator"] for c in report["cases"]} - {"none"}, {"mpi"})
        self.assertEqual([path.name for path in self.folder.iterdir()], ["results"])
        report["cases"] = [case for case in report["cases"] if case["suite"] == "topology"]
        assert_one_digest_for_each_format(self, report)

    def test_layouts_that_do_not_fit_the_job_are_skipped(self):
        sweep = ("--model", "500", "--steps", "2", "--clip-grad", "0", "--dp", "1,2,4,3")
        cases = self.job(3, *sweep)["cases"]
        self.assertEqual([case["status"] for case in cases], ["pass", "pass", "skip", "pass"])
        self.assertEqual(cases[2]["reason"], "it needs 4 ranks, and the job has 3")
        self.assertIn("has two ranks", self.finish(mpirun(2, "--dp", "4"), 3).stderr)

    def test_a_case_that_cannot_start_does_not_end_the_job(self):
        cases = self.job(2, "--dp", "2", "--steps", "2", "--model", "1000000000000,500", status=3)[
            "cases"
        ]
        self.assertIn("of host memory", cases[0]["reason"])
        self.assertEqual(cases[1]["status"], "pass")

    def test_a_failed_check_is_the_jobs_status(self):
        self.job(
            2, "--dp", "2", "--steps", "9", "--moment-dtype", "bf16", "--max-drift", "0", status=1
        )
