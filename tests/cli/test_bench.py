"""`optbench bench`. Nothing here depends on how fast anything is."""

import json
import statistics

from harness import ROOT, CommandTest
from mpi_jobs import JobTest, mpirun

SHORT = ("--backend", "cpu", "--rounds", "3")
SMALL = ("--model", "64x64", "--clip-grad", "0.25", *SHORT)
SHARDED = ("--model", "tiny", "--dp", "2", "--use-distributed-optimizer", *SHORT)


class BenchTest(CommandTest):
    def cases(self, *arguments, status=0):
        done = self.optbench("bench", *arguments, "--json", "-", status=status)
        self.text = done.stderr
        return json.loads(done.stdout)["cases"]


class Bench(BenchTest):
    def test_every_figure_follows_from_the_samples(self):
        first, second = self.cases(*SMALL, "--moment-dtype", "fp32,bf16")
        metrics, samples = second["metrics"], second["samples"]
        seconds = samples["seconds"]
        self.assertEqual((len(seconds), samples["caches_flushed"]), (3, True))
        self.assertEqual(
            [(c["name"], c["status"]) for c in second["checks"]], [("reference", "pass")]
        )
        self.assertEqual(metrics["seconds_per_step"], statistics.median(seconds))
        self.assertEqual(metrics["params_per_second"], 4096 / statistics.median(seconds))
        for figure, others in (
            (metrics["roofline_fraction"], samples["roofline_seconds"]),
            (metrics["relative_speed"][0]["ratio"], first["samples"]["seconds"]),
        ):
            self.assertEqual(
                figure, statistics.median(a / b for a, b in zip(others, seconds, strict=True))
            )
        self.assertEqual(metrics["relative_speed"][0]["to"], first["id"])
        self.assertEqual((metrics["bytes_per_param"], metrics["resting_bytes"]), (26, 14 * 4096))
        self.assertEqual(list(metrics["phases"]), ["norm", "update"])
        for whole, *parts in zip(seconds, *samples["phases"].values(), strict=True):
            self.assertLessEqual(sum(parts), whole)
        self.assertLessEqual(max(map(len, self.text.splitlines())), 100)
        self.assertTrue(second["repro"].startswith("optbench bench "))
        again = self.shell(f"{second['repro']} --rounds 3 --json -")
        self.assertEqual(json.loads(again.stdout)["cases"][0]["digest"], second["digest"])

    def test_a_step_has_only_the_phases_that_it_needs(self):
        fp8 = ("--fp8-recipe", "blockwise", "--fp8-param-gather")
        (case,) = self.cases("--model", "64x64", "--clip-grad", "0", *fp8, *SHORT)
        self.assertEqual(list(case["metrics"]["phases"]), ["update", "cast"])

    def test_a_planted_fault_gets_no_figure(self):
        (case,) = self.cases("faults", "--filter", "*fault=B02*", "--rounds", "3")
        self.assertEqual((case["status"], "samples" in case), ("xfail", False))

    def test_a_registered_subject_is_timed_beside_ours(self):
        ours, theirs = self.cases(*SMALL, "--subject", "optbench,scalar")
        self.assertEqual(ours["metrics"]["relative_speed"][0]["to"], theirs["id"])
        self.assertIn(("step", "pass"), [(c["name"], c["status"]) for c in theirs["checks"]])

    def test_a_speed_is_relative_to_the_peers_of_the_same_formats_or_else_to_all(self):
        entries = [{"params_dtype": ["fp32", "bf16"], "subject": ["optbench", "scalar"]}]
        entries += [{"moment_dtype": "bf16"}]
        (self.folder / "pairs.json").write_text(json.dumps({"cases": entries}))
        cases = self.cases("pairs.json", *SMALL)
        wide, narrow = (case["id"] for case in cases if case["config"]["subject"] == "scalar")
        self.assertIn("params_dtype=fp32", wide)
        ours = (case for case in cases if case["config"]["subject"] == "optbench")
        self.assertEqual(
            [[ratio["to"] for ratio in case["metrics"]["relative_speed"]] for case in ours],
            [[wide], [narrow], [wide, narrow]],
        )

    def test_collectives_have_their_bus_bandwidth(self):
        (case,) = self.cases(*SHARDED, "--checks", "step")
        names = [check["name"] for check in case["checks"]]
        self.assertEqual(names, ["reference", "step", "topology", "replicas"])
        plan = json.loads(self.optbench("plan", *SHARDED[:5], "--json", "-").stdout)
        phases = case["metrics"]["phases"]
        for name in ("reduce_scatter", "all_gather"):
            phase = phases[name]
            self.assertIn(f'"sent_bytes": {phase["sent_bytes"]}', json.dumps(plan))
            self.assertEqual(phase["bus_bytes_per_second"], phase["sent_bytes"] / phase["seconds"])
        self.assertEqual(
            phases["reduce_scatter"]["sent_bytes"], 2 * phases["all_gather"]["sent_bytes"]
        )

    def test_googles_json_has_each_round_or_each_case(self):
        for flags, count in (((), 3), (("--benchmark-medians",), 1)):
            (case,) = self.cases(*SMALL, "--benchmark-json", "g.json", *flags)
            rows = json.loads((self.folder / "g.json").read_text())["benchmarks"]
            self.assertEqual(
                [(r["name"], r["time_unit"]) for r in rows], count * [(case["id"], "ms")]
            )
            median = statistics.median(row["real_time"] for row in rows)
            self.assertAlmostEqual(median / 1e3 / case["metrics"]["seconds_per_step"], 1)

    def test_a_stored_sample_of_several_steps_is_still_the_time_of_one(self):
        self.optbench("bench", *SMALL, "--json", "new.json")
        report = json.loads((self.folder / "new.json").read_text())
        shown = self.optbench("report", "new.json").stdout
        report["cases"][0]["samples"]["steps_per_sample"] = 5
        (self.folder / "new.json").write_text(json.dumps(report))
        self.assertRegex(shown, r": [0-9.]+ [um]s")
        self.assertEqual(self.optbench("report", "new.json").stdout, shown)

    def test_bad_options_are_refused_before_anything_runs(self):
        for arguments, message in (
            (("--rounds", "2"), "--rounds: '2' is not auto, or a count"),
            (("--benchmark-json", "./results/latest.json"), "a place of its own"),
            (("--benchmark-json", "-", "--json", "-"), "a place of its own"),
            (("--benchmark-medians",), "--benchmark-json"),
            (("--trace", "folder"), "unknown argument"),
            (("--jobs", "2"), "unknown argument"),
        ):
            self.assertIn(message, self.optbench("bench", *arguments, status=2).stderr)

    def test_the_speed_suites_have_no_impossible_case(self):
        suites = ("speed", "speed-peers", "speed-sizes", "speed-many-tensors", "speed-topology")
        suites += ("speed-rules", ROOT / "benchmarks/rule_peers.jsonc")
        suites += tuple(path.stem for path in ROOT.glob("suites/speed-vs-*.jsonc"))
        self.assertNotIn("Dropped", self.optbench("list", *suites).stderr)


class BenchInAJob(JobTest):
    def test_cases_of_each_size_take_turns(self):
        command = mpirun(2, "--model", "tiny", "--dp", "1,2,4", *SHORT, command="bench")
        self.finish(command, 0)
        one, two, four = self.latest()["cases"]
        self.assertEqual((two["tested"]["communicator"], four["status"]), ("mpi", "skip"))
        self.assertRegex(two["repro"], "^mpirun -n 2 optbench bench .* --comm mpi$")
        self.assertIn("all_reduce", two["metrics"]["phases"])
        self.assertEqual(two["metrics"]["bytes_moved"], 2 * one["metrics"]["bytes_moved"])
        self.assertEqual(two["metrics"]["relative_speed"][0]["to"], one["id"])
