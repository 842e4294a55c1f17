"""The JSON report, and where it goes."""

import json

from harness import ROOT, SMALL, CommandTest, safetensors_bytes


def fields(value, path=""):
    """Every key's path, without the list indices."""
    if isinstance(value, list):
        return {field for item in value for field in fields(item, path)}
    if isinstance(value, dict):
        return {field for key, item in value.items() for field in fields(item, f"{path}/{key}")}
    return {path}


class Reports(CommandTest):
    def test_a_case_holds_its_resolved_config_checks_and_metrics(self):
        report = self.report("--model", "300", "--exp-avg-dtype", "bf16", "--adam-beta2", "0.9")
        self.assertEqual((report["format"], report["version"]), ("optbench-report", 1))
        self.assertEqual(
            report["summary"], {"pass": 1, "fail": 0, "xfail": 0, "skip": 0, "error": 0}
        )
        (case,) = report["cases"]
        self.assertEqual(case["id"], "custom/adam_beta2=0.9,exp_avg_dtype=bf16,model=300")
        self.assertEqual((case["config"]["steps"], case["config"]["lr"]), (100, 0.001))
        self.assertRegex(case["digest"], "^[0-9a-f]{32}$")
        self.assertEqual(
            {check["name"]: check["kind"] for check in case["checks"]},
            {
                "reference": "bitwise",
                "step": "bound",
                "drift": "tolerance",
                "grad_norm": "tolerance",
                "resume": "bitwise",
            },
        )
        metrics = case["metrics"]
        self.assertEqual(metrics["per_tensor"][0]["update_error"], metrics["update_error"])
        self.assertEqual(metrics["drift_curve"][-1]["step"], 100)

    def test_numbers_that_are_not_finite_are_strings(self):
        (case,) = self.report(*SMALL, "--grads=huge", "--main-grads-dtype=fp16", status=1)["cases"]
        self.assertEqual(case["metrics"]["grad_norm"], "inf")

    def test_a_version_1_suite_still_gives_its_stored_report(self):
        stored = json.loads((ROOT / "tests/data/report-v1.json").read_text())
        fresh = self.report(ROOT / "tests/data/suite-v1.jsonc")
        self.assertEqual(fields(stored) - fields(fresh), set())

        def outcomes(report):
            return [(case["id"], case["status"], case["digest"]) for case in report["cases"]]

        # CHANGELOG.md declares that stochastic rounding has another stream than version 1 had.
        (stochastic,) = (case for case in stored["cases"] if "rounding=stochastic" in case["id"])
        stochastic["digest"] = "cbee6f3aa83b617bc0b5142b96ee13f9"
        self.assertEqual(outcomes(fresh), outcomes(stored))

    def test_a_comparison_keeps_the_fields_of_version_1(self):
        stored = json.loads((ROOT / "tests/data/comparison-v1.json").read_text())
        self.optbench("run", *SMALL, "--json", "a.json")
        self.optbench("run", *SMALL, "--lr", "0.01", "--json", "b.json")
        fresh = self.optbench("compare", "a.json", "b.json", "--json", "-", status=1).stdout
        self.assertEqual(fields(stored) - fields(json.loads(fresh)), set())

    def test_a_file_that_the_run_reads_is_never_replaced(self):
        inputs = {"s.json": b'{"steps": 1}', "m.safetensors": safetensors_bytes({"w": [1.0]})}
        for name, content in inputs.items():
            (self.folder / name).write_bytes(content)
        (self.folder / "link").symlink_to("s.json")
        for target in [*inputs, "link"]:
            done = self.optbench("run", "s.json", "--model", ".", "--json", target, status=2)
            self.assertIn("which this run reads", done.stderr)
        self.assertEqual({name: (self.folder / name).read_bytes() for name in inputs}, inputs)

    def test_a_report_that_cannot_be_saved_is_no_pass(self):
        (self.folder / "file").touch()
        self.assertEqual(self.optbench("run", *SMALL, "--json", "file/r.json", status=2).stdout, "")
        self.optbench("run", *SMALL, "--json", ".", status=2)
        self.optbench("run", *SMALL, "--json", "/dev/full", status=3)
        self.shell(f"optbench run {' '.join(SMALL)} --json - >/dev/full", status=3)

    def test_the_report_survives_a_closed_pipe_and_keeps_a_link(self):
        (self.folder / "real.json").touch()
        (self.folder / "link.json").symlink_to("real.json")
        self.shell(f"optbench run {' '.join(SMALL)} --json link.json | true")
        self.assertEqual(json.loads((self.folder / "real.json").read_text())["exit_status"], 0)
