"""What `check` and `diff` print and write for checkpoints, whatever their kind."""

import json
import os
from pathlib import Path

import optbench
import torch
from harness import ROOT
from reader_harness import ReaderTest, edited
from training import network, train

DATA = ROOT / "tests" / "data"


def keys_in(value):
    if isinstance(value, list):
        return keys_in(value[0]) if value else None
    return {key: keys_in(item) for key, item in value.items()} if isinstance(value, dict) else None


class Commands(ReaderTest):
    def setUp(self):
        super().setUp()
        self.saves = self.folder / "saves"
        self.saves.mkdir()
        self.start()

    def start(self, dtype=torch.float32):
        self.model = network(dtype)
        self.optimizer = torch.optim.AdamW(self.model.named_parameters())

    def save(self, name, steps=0, **more):
        train(self.model, self.optimizer, steps=steps)
        saved = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        torch.save(saved | more, self.saves / name)
        return self.saves / name

    def test_one_report_holds_a_trace_and_several_checkpoints(self):
        whole, spoilt = self.save("whole.pt", 6), self.save("spoilt.pt")
        with edited(spoilt) as saved:
            saved["optimizer"]["state"][1]["exp_avg"][2] = torch.inf
        places = (DATA / "traces" / "ok-torch-fused", whole, spoilt, DATA / "sharded-checkpoint-v1")
        self.judged("check", *places, "--html", "r.html", "--junit", "r.xml", status=1)
        cases = json.loads((self.folder / "results" / "latest.json").read_text())["cases"]
        self.assertEqual([case["status"] for case in cases], ["pass", "pass", "fail", "pass"])
        (failed,) = (check for check in cases[2]["checks"] if check["status"] == "fail")
        place = [failed["failure"][key] for key in ("tensor", "index", "state")]
        self.assertEqual(place, ["0.bias", 2, "exp_avg"])
        names = [name for name, _ in self.model.named_parameters()]
        self.assertEqual([tensor["name"] for tensor in cases[1]["saved_tensors"]], names)
        self.assertIn("direction_rms", (self.folder / "r.html").read_text())
        self.assertIn("0.bias[2]", self.optbench("report", "results/latest.json", status=1).stdout)

    def test_nothing_is_written_among_a_checkpoints_files(self):
        path = self.save("whole.pt", 3)
        for folder, place in (("saves", path), ("saves", self.saves), (".", self.saves)):
            self.shell(f"cd {folder} && optbench check {place} --subject-python {self.python}")
        self.assertEqual(os.listdir(self.folder), ["saves"])
        self.assertEqual(os.listdir(self.saves), ["whole.pt"])
        for command in (("check", self.saves), ("diff", path, path)):
            self.assertIn("whole.pt", self.judged(*command, "--json", path, status=2))
        self.judged("check", path)

    def test_bf16_state_passes_with_a_warning_that_strict_counts(self):
        self.start(torch.bfloat16)
        path = self.save("narrow.pt", 6)
        self.assertIn("cannot decay", self.judged("check", path))
        self.judged("check", path, "--strict", status=3)

    def test_a_scheduler_that_has_lost_its_place_is_no_pass(self):
        train(self.model, self.optimizer, steps=6)
        scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1000).state_dict()
        for position, status in ((6, 0), (2, 0), (0, 3), (12, 3), (101, 1)):
            path = self.save("saved.pt", scheduler=scheduler | {"last_epoch": position})
            self.judged("check", path, status=status)
        self.judged("check", path, "--allow", "own-pace")
        scaler = torch.amp.GradScaler("cpu").state_dict()
        self.judged(
            "check", self.save("amp.pt", scheduler=scheduler | {"last_epoch": 9}, scaler=scaler)
        )
        self.assertIn(
            "only in the first", self.judged("diff", path, self.save("bare.pt"), status=1)
        )

    def test_an_average_of_the_weights_is_state_and_a_metric_is_not(self):
        shadow = [param.detach() / 2 for param in self.model.parameters()]
        first = self.save(
            "first.pt", 3, ema=shadow, metrics={"iou": torch.tensor([0.5, torch.nan])}
        )
        self.judged("check", first)
        self.assertIn(
            "missing: the weights of ema.0",
            self.judged("diff", first, self.save("bare.pt"), status=1),
        )
        shadow[1][0] = torch.inf
        self.assertIn("ema.1[0]", self.judged("check", self.save("inf.pt", ema=shadow), status=1))

    def test_a_tied_weight_is_compared_under_each_of_its_names(self):
        weights = self.model.state_dict()
        tied = self.save("tied.pt", 3, model=weights | {"head.weight": weights["0.weight"]})
        for factor, status in ((1, 0), (2, 1)):
            untied = self.save(
                "untied.pt", model=weights | {"head.weight": weights["0.weight"] * factor}
            )
            self.judged("diff", tied, untied, status=status)

    def test_a_model_that_lacks_one_of_the_optimizers_weights_is_no_pass(self):
        weights = {k: v for k, v in self.model.state_dict().items() if k != "0.bias"}
        self.assertIn(
            "0.bias", self.judged("check", self.save("part.pt", 3, model=weights), status=3)
        )

    def test_a_resume_that_drops_the_moments_differs_from_one_that_keeps_them(self):
        early = self.save("early.pt", 20)
        self.assertIn("CONTINUES", self.judged("diff", early, self.save("kept.pt", 5)))
        self.optimizer.state[self.model[0].weight]["exp_avg_sq"].zero_()
        text = self.judged("diff", early, self.save("dropped.pt", 5), status=1)
        self.assertIn("reset: exp_avg_sq of 0.weight fell", text)

    def test_the_result_of_diff_keeps_the_fields_of_version_one(self):
        first, second = self.save("first.pt", 4), self.save("second.pt")
        with edited(second) as saved:
            state = saved["optimizer"]["state"][0]
            state["exp_avg"] = state["exp_avg"].bfloat16()
        self.judged("diff", first, second, "--json", "diff.json", status=1)
        result = json.loads((self.folder / "diff.json").read_text())
        stored = json.loads((DATA / "checkpoint-diff-v1.json").read_text())
        self.assertEqual(keys_in(result), keys_in(stored))
        self.assertEqual(result["differences"], stored["differences"])

    def test_bad_usage_names_its_cause(self):
        path, trace = self.save("whole.pt", 1), DATA / "traces" / "ok-contract"
        self.assertIn("two of a kind", self.judged("diff", trace, path, status=2))
        self.assertIn("does not exist", self.judged("diff", path, "absent", status=2))
        self.assertIn("are for traces", self.judged("check", path, "--reference", status=2))
        self.assertIn("is not a checkpoint", self.judged("check", Path(__file__), status=2))
        self.assertIn("--subject-python", self.judged("check", path, python="absent", status=3))

    def test_the_python_function_reads_with_its_own_interpreter(self):
        self.assertIn("finite state", optbench.check(self.save("whole.pt", 2)).checked)
