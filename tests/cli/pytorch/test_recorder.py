"""The recorder, on real PyTorch."""

import contextlib
import copy
import functools
import io
import itertools
import pickle
import shutil
import types
import warnings

import optbench
import torch
from optbench.trace_file import SavedStep
from torch.optim import SGD, Adam, AdamW
from training import RecorderTest, loss_of, network, scaled_run, train

MODES = ({"foreach": False}, {"foreach": True}, {"fused": True})
RULES = (
    functools.partial(AdamW, lr=0.01, weight_decay=0.5),
    functools.partial(Adam, lr=torch.tensor(0.01), weight_decay=0.1, amsgrad=True, maximize=True),
    functools.partial(SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    functools.partial(SGD, lr=0.1, momentum=0.5, dampening=0.2),
    functools.partial(SGD, lr=0.1),
)


class Modes(RecorderTest):
    def test_every_rule_passes_in_every_mode_but_fused_16_bit_sgd(self):
        for rule, mode, dtype in itertools.product(RULES, MODES, (torch.float32, torch.bfloat16)):
            if mode.get("foreach") and rule is RULES[1]:
                mode = mode | {"lr": 0.01}  # noqa: PLW2901
            with self.subTest(rule=rule, mode=mode, dtype=dtype):
                folder = self.recorded(functools.partial(rule, **mode), dtype)
                if rule.func is SGD and "fused" in mode and dtype == torch.bfloat16:
                    self.assertIn("0.weight never changes", self.failure(folder)["cause"])
                else:
                    self.assertEqual(self.checked(folder)["checks"]["resume"]["status"], "pass")

    def test_it_changes_no_bit_and_draws_no_random_number(self):
        for mode in MODES:
            results = []
            for records in (False, True):
                model, scaler = network(), torch.amp.GradScaler("cpu")
                optimizer = AdamW(model.parameters(), **mode)
                clip = torch.nn.utils.clip_grad_norm_
                if records:
                    clip = self.record(
                        optimizer, model, scaler=scaler, max_elements=2048
                    ).clip_grad_norm_
                scaled_run(model, optimizer, scaler, clip)
                results.append(
                    [model.state_dict(), optimizer.state_dict()["state"], torch.get_rng_state()]
                )
            torch.testing.assert_close(*results, rtol=0, atol=0)

    def test_copies_of_the_scaler_and_the_optimizer_are_their_own(self):
        model, scaler = network(), torch.amp.GradScaler("cpu")
        optimizer = AdamW(model.parameters())
        recorder = self.record(optimizer, model, scaler=scaler)
        for duplicate in (copy.deepcopy, lambda job: pickle.loads(pickle.dumps(job))):
            scaled_run(*duplicate((model, optimizer, scaler)))
        self.assertEqual(recorder.files, [])

    def test_a_closure_schedulers_hooks_and_a_new_group(self):
        model = network()
        optimizer = AdamW(model[0].parameters(), lr=0.01)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            before = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            recorder = self.record(optimizer, model)
            after = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
            for _ in range(3):
                optimizer.zero_grad()
                optimizer.step(lambda: loss_of(model).backward())
                before.step()
                after.step()
        optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.03})

        def triple(*_):
            for param in model.parameters():
                param.grad *= 3

        optimizer.register_step_pre_hook(triple)
        train(model, optimizer, 2)
        case = self.checked(recorder.folder, "--strict")
        self.assertEqual(case["metrics"]["tensors"], 4)

    def test_a_compiled_step_stays_compiled_once(self):
        graphs = []
        model = network()
        optimizer = AdamW(model.parameters(), lr=torch.tensor(0.01))
        recorder = self.record(optimizer, model, [2, 5, 6])
        step = torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph) or graph)
        counts = []
        for _ in range(7):
            optimizer.zero_grad()
            loss_of(model).backward()
            step()
            counts.append(len(graphs))
        self.assertEqual(self.checked(recorder.folder)["config"]["steps"], 3)
        self.assertEqual((counts[0] > 0, counts[2]), (True, counts[-1]))

    def test_missing_sparse_complex_empty_and_channels_last_tensors(self):
        for rule in (RULES[0], RULES[3]):
            torch.manual_seed(0)
            params = {
                "conv": torch.randn(4, 3, 3, 3).to(memory_format=torch.channels_last),
                "complex": torch.randn(5, dtype=torch.complex64),
                "empty": torch.zeros(0, 3),
                "scalar": torch.tensor(1.0),
                "rare": torch.randn(9, 2),
            }
            optimizer = rule(params.values())
            recorder = self.record(optimizer, params, steps=[2, 3, 5])
            for step in range(1, 6):
                for param in params.values():
                    param.grad = torch.randn_like(param)
                rare = params["rare"].grad.to_sparse() if rule is RULES[3] else params["rare"].grad
                params["rare"].grad = rare if step % 2 else None
                optimizer.step()
            self.assertEqual(self.checked(recorder.folder)["config"]["steps"], 3)


class Sparse(RecorderTest):
    def embedding(self, spoil, **settings):
        torch.manual_seed(0)
        table = torch.nn.Embedding(200, 16, sparse=True)
        optimizer = SGD(table.parameters(), lr=0.1, **settings)
        optimizer.register_step_post_hook(lambda *_: table.weight.data.mul_(spoil))
        recorder = self.record(optimizer, table, max_elements=2048)
        for _ in range(4):
            optimizer.zero_grad()
            (table(torch.randint(200, (2000,)) // 10 * 10) * torch.randn(2000, 16)).sum().backward()
            optimizer.step()
        return recorder.folder

    def test_repeated_tokens_pass_and_a_small_error_beside_them_fails(self):
        for settings in ({}, {"momentum": 0.9}, {"momentum": 0.9, "nesterov": True}):
            self.checked(self.embedding(1, **settings))
        self.failure(self.embedding(1.002))


class Scaling(RecorderTest):
    def scaled(self, make_optimizer, clips, **options):
        model, scaler = network(), torch.amp.GradScaler("cpu")
        optimizer = make_optimizer(model.parameters())
        recorder = self.record(optimizer, model, scaler=scaler, max_elements=2048)
        scaled_run(model, optimizer, scaler, recorder.clip_grad_norm_ if clips else None, **options)
        return recorder.folder

    def test_skips_and_norms_are_seen(self):
        for mode, clips in itertools.product(MODES, (False, True)):
            case = self.checked(
                self.scaled(functools.partial(AdamW, **mode), clips, overflows=(1, 3)), "--strict"
            )
            self.assertEqual(
                (case["metrics"]["skipped_steps"], case["metrics"]["clipped_steps"]), (2, 3 * clips)
            )
            self.assertEqual("grad_norm" in case["checks"], clips)

    def test_clipping_before_unscaling_fails(self):
        for mode in MODES:
            folder = self.scaled(functools.partial(AdamW, **mode), True, unscales=False)
            self.assertIn("before unscaling", self.failure(folder, "grad_norm")["cause"])

    def test_a_clip_that_does_nothing_fails_although_the_gradient_is_sampled(self):
        model = network()
        optimizer = AdamW(model.parameters())
        recorder = self.record(optimizer, model, max_elements=2048)
        loss_of(model).backward()
        recorder.clipping(
            lambda params, _: torch.nn.utils.get_total_norm([p.grad for p in params])
        )(model.parameters(), 0.01)
        optimizer.step()
        self.assertIn("not clipped", self.failure(recorder.folder, "grad_norm")["cause"])

    def test_clipping_in_a_closure_belongs_to_that_step(self):
        model = network()
        optimizer = AdamW(model.parameters())
        recorder = self.record(optimizer, model, [1])
        optimizer.step(
            lambda: (loss_of(model).backward(), recorder.clip_grad_norm_(model.parameters(), 0.01))
        )
        self.assertEqual(self.checked(recorder.folder)["metrics"]["clipped_steps"], 1)

    def test_the_scaler_may_be_given_a_wrapper(self):
        model, scaler = network(), torch.amp.GradScaler("cpu")
        inner = AdamW(model.parameters())
        recorder = self.record(inner, model, scaler=scaler)
        wrapper = types.SimpleNamespace(
            param_groups=inner.param_groups, zero_grad=inner.zero_grad, step=inner.step
        )
        scaled_run(model, wrapper, scaler)
        self.assertEqual(self.checked(recorder.folder)["metrics"]["skipped_steps"], 1)

    def test_counts_stay_right_over_skips_that_are_not_recorded(self):
        for mode in MODES:
            model, scaler = network(), torch.amp.GradScaler("cpu")
            optimizer = AdamW(model.parameters(), **mode)
            recorder = self.record(optimizer, model, steps=[5], scaler=scaler)
            scaled_run(model, optimizer, scaler, overflows=(1, 3))
            self.assertEqual(SavedStep(recorder.files[0]).value("step", None), 3)
            self.checked(recorder.folder)


class Sampling(RecorderTest):
    def test_it_keeps_whole_blocks_the_ends_and_the_live_rows(self):
        table = torch.nn.Embedding(5000, 33)
        optimizer = AdamW(table.parameters())
        recorder = self.record(optimizer, table, max_elements=4096)
        for row in (1234, 4321):
            optimizer.zero_grad()
            table(torch.tensor([row])).sum().backward()
            optimizer.step()
        ranges = SavedStep(recorder.files[1]).value("tensors", {})["weight"]["ranges"]
        self.assertEqual((ranges[0][0], ranges[-1][1]), (0, 165000))
        self.assertEqual({begin % 256 for begin, _ in ranges}, {0})
        for row in (1234, 4321):
            self.assertTrue(any(begin <= 33 * row < end for begin, end in ranges))
        self.assertEqual(self.checked(recorder.folder)["metrics"]["coverage"], recorder.coverage)
        self.assertLessEqual(recorder.coverage, 4096 / 165000)

    def test_a_model_of_many_tensors_is_rationed_and_still_covered_by_sums(self):
        for spoils in (False, True):
            params = {str(number): torch.randn(1024) for number in range(300)}
            optimizer = AdamW(params.values())
            recorder = self.record(optimizer, params, None)
            for step in range(1, 6):
                for param in params.values():
                    param.grad = torch.randn(1024)
                if spoils and step == 5:
                    optimizer.register_step_post_hook(lambda *_, p=params["1"]: p[600:601].zero_())
                optimizer.step()
            self.assertEqual(SavedStep(recorder.files[4]).value("tensors", {})["1"]["ranges"], [])
            self.checked(recorder.folder, status=int(spoils))
        replay = self.report("--grads", recorder.folder, "--moment-dtype", "fp32")
        self.assertEqual(replay["summary"]["pass"], 1)


class HomeMade(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1, beta=0.9):
        super().__init__(params, {"lr": lr, "beta": beta})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                velocity = self.state[param].setdefault("velocity", torch.zeros_like(param))
                param.sub_(group["lr"] * velocity.mul_(group["beta"]).add_(param.grad))


class Refusals(RecorderTest):
    def test_an_unknown_optimizer_has_no_verdict_until_it_is_described(self):
        self.assertIn("HomeMade", self.checked(self.recorded(HomeMade), status=3)["reason"])
        optbench.describe(
            HomeMade,
            optimizer="sgd",
            state={"momentum_buffer": "velocity"},
            settings=lambda group: {"momentum": group["beta"]},
        )
        self.checked(self.recorded(HomeMade), "--strict")

    def test_bad_arguments_are_refused_at_once(self):
        for options in (
            {"steps": []},
            {"steps": "3-"},
            {"max_elements": 5},
            {"variants": "tf"},
            {"start": -1},
        ):
            with self.assertRaises(ValueError):
                self.recorded(AdamW, **options)
        with self.assertRaisesRegex(TypeError, "float64"):
            self.recorded(AdamW, torch.float64)
        self.assertEqual(list(self.folder.iterdir()), [])

    def test_two_optimizers_cannot_share_a_folder(self):
        model = network()
        optimizers = [AdamW(model[layer].parameters()) for layer in (0, 2)]
        (self.folder / "step-000001.safetensors").write_bytes(b"cut")
        for optimizer in optimizers:
            optbench.record(optimizer, model, self.folder)
        with self.assertRaisesRegex(RuntimeError, "its own folder"):
            for optimizer in 2 * optimizers:
                train(model, optimizer, 1)

    def test_the_recorders_own_failure_is_no_verdict_and_the_job_goes_on(self):
        def is_chosen(step):
            return 1 / (step - 3) < 1

        model = network()
        optimizer = AdamW(model.parameters())
        recorder = self.record(optimizer, model, is_chosen)
        with self.assertWarnsRegex(RuntimeWarning, "ZeroDivisionError"):
            train(model, optimizer, 3)
        self.assertIn("the recorder failed", self.checked(recorder.folder, status=3)["reason"])

    def test_a_job_that_ends_before_its_first_chosen_step_is_no_verdict(self):
        case = self.checked(self.recorded(AdamW, steps=[300]), status=3)
        self.assertIn("before a step was recorded", case["reason"])

    def test_a_folder_that_vanishes_does_not_end_the_training(self):
        model = network()
        optimizer = AdamW(model.parameters())
        recorder = self.record(optimizer, model)
        train(model, optimizer, 1)
        shutil.rmtree(recorder.folder)
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()) as errors:
            warnings.simplefilter("error")
            train(model, optimizer, 3)
        self.assertEqual(errors.getvalue().count("cannot save"), 1)
