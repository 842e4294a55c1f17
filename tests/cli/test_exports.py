"""The schema, JUnit, CSV, Markdown and the terminal; and that users' names stay text in each."""

import csv
import io
import json
import os
import re
import xml.etree.ElementTree as ET

import jsonschema
from harness import ROOT, SMALL, CommandTest, safetensors_bytes

HOSTILE = "=</script><img src=x onerror=alert(1)>]]>&'\"`|*_@all $(touch hit)\x1b[31m\n\uffff"
SCHEMA = json.loads((ROOT / "docs/report.schema.json").read_text())
# As published, the schema allows new fields. This copy does not, so that none goes undescribed.
CLOSED = json.loads(
    json.dumps(SCHEMA).replace('"properties":', '"additionalProperties": false, "properties":')
)


def hostile_run(test, *flags):
    """One pass and one failure, with that in the names of the suite, the model and a tensor."""
    model = "m " + HOSTILE.replace("/", "") + ".safetensors"
    (test.folder / model).write_bytes(safetensors_bytes({HOSTILE: [0.1 * i for i in range(64)]}))
    suite = {"model": model, "steps": 3, "moment_dtype": ["fp32", "bf16"], "max_drift": 1e-9}
    (test.folder / "=s<b>.json").write_text(json.dumps(suite))
    return test.optbench(
        "run", "=s<b>.json", "--backend", "cpu", "--json", "r.json", *flags, status=1
    )


class Schema(CommandTest):
    def test_real_reports_of_each_kind_hold_to_it(self):
        self.optbench("run", *SMALL, "--trace", "t", "--json", "old.json")
        commands = (
            "run quick --steps 3 --shard 1/2 --baseline old.json",
            "run --grads backprop --steps 20 --dp 1,2 --max-drift 0 --moment-dtype bf16",
            "run --grads t --moment-dtype fp32,bf16",
            "run faults --filter '*fault=B02*'",
            "run --model 281474976710656,300 --steps 2 --grads huge --main-grads-dtype fp16",
            "bench --model tiny --dp 1,2 --use-distributed-optimizer --rounds 3",
            f"check t {ROOT}/tests/data/sharded-checkpoint-v1",
            f"run --from {ROOT}/examples/recipes/nemo.yaml --steps 2",
            f"report {ROOT}/tests/data/killed-v1.json",
        )
        reports = [
            json.loads(self.shell(f"optbench {line} --json - || true").stdout) for line in commands
        ]
        stored = [
            ROOT / "tests/data/report-v1.json",
            *ROOT.glob("results/speed*.json"),
            *ROOT.glob("results/baselines/*"),
        ]
        for report in [*reports, *(json.loads(path.read_text()) for path in stored)]:
            jsonschema.validate(report, CLOSED)
        reports[0]["cases"][0]["status"] = "fine"
        self.assertRaises(jsonschema.ValidationError, jsonschema.validate, reports[0], SCHEMA)

    def test_plans_comparisons_and_journals_hold_to_their_parts_of_it(self):
        data = ROOT / "tests/data"
        recipe = ROOT / "examples/recipes/megatron.sh"
        head, *cases = (data / "killed-v1.json.journal").read_text().splitlines()
        for part, text in (
            ("plan", (data / "plan-v1.json").read_text()),
            ("plan", self.optbench("plan", "--from", recipe, "--json", "-").stdout),
            ("comparison", (data / "comparison-v1.json").read_text()),
            ("journal", head),
            ("case", cases[0]),
        ):
            with self.subTest(part):
                schema = {"$ref": f"#/$defs/{part}", "$defs": CLOSED["$defs"]}
                jsonschema.validate(json.loads(text), schema)


class Formats(CommandTest):
    def test_junit_has_counts_messages_and_the_reproducer(self):
        hostile_run(self, "--junit", "r.xml")
        root = ET.parse(self.folder / "r.xml").getroot()
        self.assertEqual(
            [root.get(key) for key in ("tests", "failures", "errors")], ["2", "1", "0"]
        )
        passed, failed = root.findall("testsuite/testcase")
        self.assertEqual((passed.find("failure"), passed.get("classname").count(".")), (None, 1))
        self.assertRegex(failed.find("failure").get("message"), "^drift: ")
        self.assertRegex(failed.find("failure").text, r"(?s)</script><img.*repro: optbench run ")

    def test_junit_is_red_whenever_the_exit_status_is(self):
        self.optbench("run", *SMALL, "--json", "old.json")
        for flags, status in (
            (("--seed", "1", "--baseline", "old.json"), 1),
            (("--filter", "none"), 3),
        ):
            root = ET.fromstring(
                self.optbench("run", *SMALL, *flags, "--junit", "-", status=status).stdout
            )
            self.assertGreater(int(root.get("failures")) + int(root.get("errors")), 0)

    def test_csv_has_a_row_for_each_case_and_no_formula(self):
        hostile_run(self, "--csv", "r.csv")
        rows = list(csv.DictReader(io.StringIO((self.folder / "r.csv").read_text())))
        case = json.loads((self.folder / "r.json").read_text())["cases"][1]
        self.assertEqual([row["status"] for row in rows], ["pass", "fail"])
        self.assertEqual(float(rows[1]["update_error"]), case["metrics"]["update_error"])
        self.assertEqual((rows[1]["repro"], rows[1]["suite"]), (case["repro"], "'=s<b>"))
        self.assertEqual(
            [cell for row in rows for cell in row.values() if cell.startswith("=")], []
        )

    def test_markdown_and_the_terminal_show_names_as_text(self):
        self.optbench("run", *SMALL, "--json", "old.json")
        done = hostile_run(self, "--baseline", "old.json")
        self.assertNotIn("\x1b", done.stdout + self.optbench("report", "r.json", status=1).stdout)
        table = self.optbench("compare", "old.json", "r.json", "--markdown", status=1).stdout
        rows = [line for line in table.splitlines() if line.startswith("|")]
        self.assertEqual({row.count("|") for row in rows}, {5})
        self.assertNotRegex(re.sub(r"</?code>|<br>|\*\*REGRESSION\*\*", "", table), "[<>`*_@\x1b]")

    def test_two_outputs_cannot_share_a_place(self):
        for flags in (("--html", "./r.json"), ("--csv", "-", "--junit", "-")):
            self.assertIn(
                "of its own", self.optbench("run", "--json", "r.json", *flags, status=2).stderr
            )


class Terminal(CommandTest):
    def test_every_repro_gives_its_case_again(self):
        hostile_run(self)
        cases = json.loads((self.folder / "r.json").read_text())["cases"]
        for suite in (
            "quick",
            "precision",
            "groups",
            "schedules",
            "scaling",
            "fp8",
            "topology",
            "checkpoint",
        ):
            done = self.shell(f"optbench run {suite} --steps 4 --shard 2/5 --json - || true")
            cases += json.loads(done.stdout)["cases"]
            self.assert_fits(done.stderr)
        self.assertGreater(len(cases), 50)
        for case in cases:
            (again,) = json.loads(self.shell(f"{case['repro']} --json - || true").stdout)["cases"]
            for key in ("config", "status", "digest", "checks"):
                self.assertEqual(again[key], case[key], case["repro"])
        self.assertFalse((self.folder / "hit").exists())

    def assert_fits(self, text):
        for line in text.splitlines():
            self.assertTrue(len(line) <= 100 or line.startswith("  repro: "), line)

    def test_failures_come_last_and_only_a_repro_is_wider_than_the_page(self):
        text = hostile_run(self).stdout
        self.assert_fits(text)
        self.assertRegex(
            text, r"(?s)Drift was decided by.*FAIL #2 .*repro: [^\n]*\n\nFAIL: 1 pass, 1 fail"
        )

    def test_colour_is_for_a_terminal_that_wants_it(self):
        def shown(variables):
            primary, secondary = os.openpty()
            run = f"optbench run {' '.join(SMALL)} >{os.ttyname(secondary)}"
            self.shell(f"env -u NO_COLOR TERM=xterm {variables} {run}")
            text = os.read(primary, 65536)
            for descriptor in (primary, secondary):
                os.close(descriptor)
            return text

        self.assertIn(b"\x1b[32m", shown(""))
        self.assertNotIn(b"\x1b", shown("NO_COLOR=1"))
