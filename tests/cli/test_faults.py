"""The re-created faults, and that the suite itself can fail."""

from harness import ROOT, CommandTest


class Faults(CommandTest):
    def test_a_fault_of_another_rule_is_dropped_and_not_missed(self):
        listed = self.optbench("list", "faults", "--optimizer", "lion")
        self.assertIn("cannot be planted in Lion", listed.stderr)
        self.assertNotIn("B06", listed.stdout)
        self.assertIn("B07", listed.stdout)

    def test_all_are_caught_and_the_page_counts_what_was_seen(self):
        report = self.report("faults", "--strict")
        faults = [case["fault"] for case in report["cases"] if "fault" in case]
        names = [f"B{n:02}" for n in range(2, 46)] + [f"M{n:02}" for n in range(1, 6)]
        self.assertEqual(sorted(fault["name"][:3] for fault in faults), names)
        self.assertEqual((report["summary"]["xfail"], report["summary"]["pass"]), (len(names), 4))
        for fault in faults:
            self.assertRegex(fault["recreated_from"], r"^[\w.-]+/[\w.-]+#\d+$")
        # The page also counts B01, which is in `faults-large` and which the usual test sees.
        seen = 1 + sum(fault["usual_test_sees"] for fault in faults)
        page = " ".join((ROOT / "docs/reference/findings.md").read_text().split())
        self.assertIn(f"The checks catch all {1 + len(faults)}.", page)
        self.assertIn(f"sees {seen} of them", page)

    def test_a_fault_that_is_not_triggered_fails_its_case(self):
        (case,) = self.report(
            "--subject", "scalar", "--fault", "b10", "--model", "64", "--steps", "9", status=1
        )["cases"]
        self.assertIn("step misses the planted fault", case["reason"])

    def test_so_does_one_whose_check_is_left_out(self):
        self.report("faults", "--filter", "*B07*", "--checks", "drift", status=1)

    def test_so_does_one_whose_control_fails(self):
        (case,) = self.report(
            "faults", "--filter", "*B14*", "--moment-dtype", "bf16", "--max-drift", "0", status=1
        )["cases"]
        self.assertEqual((case["fault"]["caught"], case["fault"]["control"]), (True, "fail"))

    def test_a_fault_needs_its_host(self):
        self.assertIn("--subject scalar", self.optbench("run", "--fault", "B07", status=2).stderr)
