"""A recorded job's course, in the report."""

import json
import math

import jsonschema
from harness import ROOT
from trace_harness import TraceTest
from traces import squares, train


def long_job(test, length=100_000):
    """It has a spike of one step in the lr, a burst of skips, lone skips, and a restart."""
    steps = train()
    folder = test.save(steps)
    scale = 2.0**16
    for number, span in enumerate((range(1, length // 2), range(length // 2, length + 1)), 1):
        lines = [{"format": "optbench-log", "version": 1, "first_step": span[0]}]
        for step in span:
            lr = 0.05 if step == 31_337 else 0.005 * (1 + math.cos(math.pi * step / length))
            skipped = step % 4000 == 7 or 70_010 <= step < 70_022
            lines.append({"step": step, "lr": [lr, lr / 4, lr], "loss_scale": scale})
            lines[-1] |= {"skipped": True} if skipped else {}
            scale *= 0.5 if skipped else 2 if step % 2000 == 0 and scale < 2**16 else 1
        text = "".join(json.dumps(line) + "\n" for line in lines)
        (folder / f"log-{number:03}.jsonl").write_text(text)
    return folder, steps


class Timeline(TraceTest):
    def test_a_long_job_stays_small_and_loses_no_spike_or_burst(self):
        folder, steps = long_job(self)
        text = self.optbench("check", folder, "--json", "-").stdout
        self.assertLess(len(text), 60_000)
        schema = (ROOT / "docs/report.schema.json").read_text()
        closed = schema.replace('"properties":', '"additionalProperties": false, "properties":')
        jsonschema.validate(json.loads(text), json.loads(closed))
        timeline = json.loads(text)["cases"][0]["timeline"]
        self.assertEqual([curve["groups"] for curve in timeline["lr"]], [[0, 2], [1]])
        lr = dict(zip(timeline["lr"][0]["steps"], timeline["lr"][0]["values"], strict=True))
        self.assertEqual((min(lr), lr[31_337], max(lr)), (1, 0.05, 100_000))
        self.assertEqual(min(timeline["loss_scale"]["values"]), 2**4)
        self.assertIn({"first_step": 70_010, "last_step": 70_021, "count": 12}, timeline["skips"])
        self.assertEqual(sum(skips["count"] for skips in timeline["skips"]), 25 + 12)
        self.assertEqual(timeline["restarts"], [50_000])
        self.assertAlmostEqual(timeline["grad_norm"]["values"][0], math.sqrt(squares(steps[0])))

    def test_a_trace_with_no_log_has_none(self):
        self.assertNotIn("timeline", self.checked(self.save(train())))
