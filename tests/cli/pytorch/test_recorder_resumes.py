"""The recorder across loads, edits and jobs."""

import copy
import itertools

import optbench
import torch
from torch.optim import SGD, AdamW
from training import RecorderTest, network, scaled_run, train


class Resumes(RecorderTest):
    def test_a_load_that_loses_the_count_is_caught_in_one_job_or_the_next(self):
        for is_new_job, loses_count in itertools.product((False, True), repeat=2):
            model = network()
            optimizer = AdamW(model.parameters())
            recorder = self.record(optimizer, model)
            train(model, optimizer, 3)
            saved = copy.deepcopy(optimizer.state_dict())
            for state in saved["state"].values() if loses_count else ():
                state["step"].zero_()
            if is_new_job:
                optimizer = AdamW(model.parameters())
                optbench.record(optimizer, model, recorder.folder, 9)
            optimizer.load_state_dict(saved)
            train(model, optimizer, 2)
            case = self.checked(recorder.folder, status=int(loses_count))
            self.assertEqual(case["config"]["last_step"], 5)
            self.assertEqual("the count was reset" in case.get("reason", ""), loses_count)

    def test_start_gives_the_count_and_otherwise_the_optimizer_does(self):
        for start, status in ((None, 0), (4, 0), (40, 1)):
            model = network()
            optimizer = AdamW(model.parameters())
            train(model, optimizer, 4)
            recorder = self.record(optimizer, model, start=start)
            train(model, optimizer, 1)
            self.assertEqual(
                self.checked(recorder.folder, status=status)["config"]["first_step"],
                (start or 0) + 1,
            )

    def test_another_run_in_the_folder_overwrites_nothing_and_is_not_joined(self):
        folder = self.recorded(AdamW)
        before = {path: path.read_bytes() for path in folder.iterdir()}
        model = network()
        optimizer = AdamW(model.parameters())
        optbench.record(optimizer, model, folder, 2)
        train(model, optimizer)
        self.assertEqual({path: path.read_bytes() for path in before}, before)
        config = self.checked(folder)["config"]
        self.assertEqual((config["first_step"], config["last_step"]), (6, 7))

    def test_an_edit_keeps_the_count_unless_it_gives_another(self):
        for start, status in ((None, 1), (1, 0)):
            model = network()
            optimizer = AdamW(model.parameters())
            recorder = self.record(optimizer, model)
            train(model, optimizer, 1)
            saved = copy.deepcopy(optimizer.state_dict())
            train(model, optimizer, 2)
            optimizer.load_state_dict(saved)
            recorder.edited(start)
            train(model, optimizer, 1)
            self.checked(recorder.folder, status=status)

    def test_start_leaves_a_gap_and_spares_a_parameter_that_was_frozen(self):
        model, scaler = network(), torch.amp.GradScaler("cpu")
        model[2].requires_grad_(False)
        optimizer = AdamW(model.parameters())
        with self.record(optimizer, model, 3, scaler=scaler) as first:
            scaled_run(model, optimizer, scaler, overflows=(1, 2))
        model[2].requires_grad_(True)
        optbench.record(optimizer, model, first.folder, 2, start=3)
        train(model, optimizer, 2)
        self.assertEqual(self.checked(first.folder)["config"]["last_step"], 8)

    def test_momentum_that_is_lost_between_samples_is_caught(self):
        model = network()
        optimizer = SGD(model.parameters(), 0.1, 0.9)
        recorder = self.record(optimizer, model, [1, 4])
        train(model, optimizer, 3)
        optimizer.state.clear()
        train(model, optimizer, 1)
        self.assertIn("the state was lost", self.failure(recorder.folder, "resume")["cause"])

    def test_a_clamp_passes_once_it_is_declared(self):
        for declares in (False, True):
            model = network()
            optimizer = AdamW(model.parameters())
            with self.record(optimizer, model) as recorder:
                train(model, optimizer, 2)
                model[0].weight.data.clamp_(-0.1, 0.1)
                if declares:
                    recorder.edited()
                train(model, optimizer, 2)
            train(model, optimizer, 1)
            self.assertEqual(
                self.checked(recorder.folder, status=int(not declares))["config"]["steps"], 4
            )
