"""What --from reads, against what transformers, DeepSpeed and Megatron Core make of the same."""

import dataclasses
import json
import sys

import megatron_without_gpu  # noqa: F401
import optbench
import torch
import transformers
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from recipe_harness import RecipeTest
from safetensors import safe_open
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

STEPS = 12


class PackageTest(RecipeTest):
    def config(self, file, *flags):
        return self.planned(file, "--model=tiny", *flags)["cases"][0]["config"]

    def applied(self, file, trace):
        """The groups' settings at each step of a run."""
        self.report("--from", file, f"--steps={STEPS}", "--model=8x8", "--trace", trace)
        steps = []
        for path in sorted((self.folder / trace).glob("step-*")):
            with safe_open(path, "pt") as step:
                steps.append(json.loads(step.metadata()["groups"])[0])
        return steps

    def assert_follows(self, steps, optimizer, advance):
        self.assertEqual(len(steps), STEPS)
        for number, ours in enumerate(steps):
            theirs = optimizer.param_groups[0]
            for key in ("lr", "weight_decay", "eps"):
                self.assertAlmostEqual(ours[key], theirs[key], delta=1e-12, msg=(number, key))
            self.assertEqual(tuple(ours["betas"]), theirs["betas"])
            optimizer.step()
            advance()


class Transformers(PackageTest):
    def trainer(self, keys):
        arguments = transformers.TrainingArguments(self.folder / "out", use_cpu=True, **keys)
        return transformers.Trainer(torch.nn.Linear(8, 8), arguments)

    def test_the_trainers_optimizer_and_each_schedule(self):
        for number, (name, warmup, more) in enumerate(
            [
                ("linear", 0, {}),
                ("cosine", 0.25, {}),
                ("constant", 3, {}),
                ("constant_with_warmup", 3, {}),
                ("cosine_with_restarts", 2, {}),
                ("cosine_with_min_lr", 2, {"min_lr_rate": 0.1}),
                ("polynomial", 2, {}),
                ("inverse_sqrt", 3, {}),
                ("warmup_stable_decay", 2, {"num_decay_steps": 5, "min_lr_ratio": 0.2}),
                ("warmup_stable_decay", 2, {"num_decay_steps": 5, "decay_type": "1-sqrt"}),
            ]
        ):
            with self.subTest(name):
                keys = {"lr_scheduler_type": name, "lr_scheduler_kwargs": more}
                trainer = self.trainer(keys | {"warmup_steps": warmup, "max_steps": STEPS + 1})
                trainer.create_optimizer_and_scheduler(STEPS + 1)
                # Every field is in this file, so none at its default may be left unapplied.
                file = self.write(trainer.args.to_json_string(), "arguments.json")
                steps = self.applied(file, f"trace{number}")
                self.assert_follows(steps, trainer.optimizer, trainer.lr_scheduler.step)

    def test_its_defaults(self):
        whole = self.write(self.trainer({}).args.to_json_string(), "whole.json")
        bare = self.write('{"output_dir": "out", "num_train_epochs": 3}', "bare.json")
        self.assertEqual(self.config(bare), self.config(whole))

    def test_deepspeeds_auto_values(self):
        automatic = {
            "gradient_clipping": "auto",
            "bf16": {"enabled": "auto"},
            "optimizer": {
                "type": "AdamW",
                "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto"),
            },
            "scheduler": {
                "type": "WarmupDecayLR",
                "params": dict.fromkeys(
                    ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"),
                    "auto",
                ),
            },
        }
        keys = {"learning_rate": 0.25, "adam_beta2": 0.9, "adam_epsilon": 1e-6, "bf16": True}
        keys |= {"max_grad_norm": 3, "weight_decay": 0.5, "max_steps": 90, "warmup_steps": 0.125}
        filled = HfTrainerDeepSpeedConfig(automatic)
        arguments = self.trainer(keys).args
        filled.trainer_config_process(arguments)
        filled.trainer_config_finalize(arguments, None, 90)
        self.write(json.dumps(automatic), "auto.json")
        self.write(json.dumps(keys | {"deepspeed": "auto.json"}), "job.json")
        self.write(json.dumps(filled.config), "filled.json")
        self.assertEqual(self.config("job.json"), self.config("filled.json"))


class Megatron(PackageTest):
    # They only log, move work in time, or belong to a rule or a feature that is not in use.
    HARMLESS = (
        *("muon_", "soap_", "adaptive_muon_", "lion_", "sgd_", "pin_cpu_", "overlap_", "log_"),
        *("barrier_", "timers", "config_logger_dir", "optimizer_cuda_graph", "reuse_grad_buf"),
        *("optimizer_offload_fraction", "use_torch_optimizer_for", "layer_wise_param_layout"),
        *("fp8_recipe", "initial_loss_scale", "min_loss_scale", "loss_scale_window", "hysteresis"),
        "store_param_remainders",
    )

    def saved(self, optimizer):
        sections = {
            "optimizer": {"_target_": "megatron.core.optimizer.OptimizerConfig", **optimizer},
            "ddp": dataclasses.asdict(DistributedDataParallelConfig()),
        }
        return self.write(json.dumps(sections, default=str), "run_config.json")

    def test_its_defaults(self):
        for rule in ("adam", "sgd", "lion", "muon"):
            given = {"lr": 1, "optimizer": rule, "fp16": True}
            whole = self.saved(dataclasses.asdict(OptimizerConfig()) | given)
            self.assertEqual(self.unapplied(whole), [])
            self.assertEqual(self.config(whole), self.config(self.saved(given)))

    def test_each_field_is_applied_or_unapplied_or_known_to_be_harmless(self):
        usual = dataclasses.asdict(OptimizerConfig()) | {"lr": 1, "params_dtype": torch.bfloat16}
        for field, value in usual.items():
            if field.startswith(self.HARMLESS):
                continue
            other = not value if isinstance(value, bool) else 0.5
            if isinstance(value, torch.dtype):
                other = torch.float16
            file = self.saved(usual | {field: "sgd" if field == "optimizer" else other})
            done = self.optbench(
                "plan", "--from", file, "--json", "-", status=3 if self.is_open(file) else 0
            )
            with self.subTest(field):
                self.assertNotIn(f"optimizer.{field}", json.loads(done.stdout)["from"]["ignored"])

    def is_open(self, file):
        return any("offload" in key or "layer_wise" in key for key in self.unapplied(file))

    def test_the_schedule_with_a_weight_decay_that_rises_over_the_whole_job(self):
        file = self.write(
            "--lr 0.5 --min-lr 0.125 --bf16 --lr-decay-style cosine --global-batch-size 4 "
            "--train-samples 400 --lr-decay-samples 40 --lr-warmup-samples 12 "
            "--weight-decay-incr-style linear --start-weight-decay 0 --end-weight-decay 0.5"
        )
        optimizer = torch.optim.AdamW([torch.zeros(1, requires_grad=True)])
        scheduler = OptimizerParamScheduler(
            optimizer,
            init_lr=0,
            max_lr=0.5,
            min_lr=0.125,
            lr_warmup_steps=12,
            lr_decay_steps=40,
            lr_decay_style="cosine",
            start_wd=0,
            end_wd=0.5,
            wd_incr_steps=400,
            wd_incr_style="linear",
        )
        self.assert_follows(self.applied(file, "trace"), optimizer, lambda: scheduler.step(4))


class Checkpoints(PackageTest):
    def test_a_checkpoint_gives_its_settings_and_says_what_it_lacks(self):
        model = torch.nn.Linear(8, 8, dtype=torch.bfloat16)
        optimizer = torch.optim.AdamW(model.parameters(), 0.25, (0.5, 0.75), weight_decay=0.125)
        model(torch.ones(8, dtype=torch.bfloat16)).sum().backward()
        optimizer.step()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, self.folder / "last.pt")
        python = f"--subject-python={sys.executable}"
        run = ("--from", "last.pt", python, "--steps=3", "--checks=step")
        report = self.report(*run, status=3)
        self.assertEqual([one["key"] for one in report["from"]["unapplied"]], ["clipping"])
        config = self.report(*run, "--clip-grad=0")["cases"][0]["config"]
        expected = {"lr": 0.25, "adam_beta1": 0.5, "adam_beta2": 0.75, "weight_decay": 0.125}
        expected |= {"main_params_dtype": "none", "exp_avg_dtype": "bf16", "decay_policy": "all"}
        self.assertEqual({axis: config[axis] for axis in expected}, expected)

    def test_a_trace_gives_clipping_by_norm_and_leaves_clipping_by_value(self):
        for clip, keys in (("norm", []), ("value", ["clipping"])):
            model = torch.nn.Linear(8, 8)
            optimizer = torch.optim.AdamW(model.parameters())
            with optbench.record(optimizer, model, self.folder / clip):
                for _ in range(3):
                    optimizer.zero_grad()
                    model(torch.ones(8)).sum().backward()
                    getattr(torch.nn.utils, f"clip_grad_{clip}_")(model.parameters(), 0.5)
                    optimizer.step()
            self.assertEqual(self.unapplied(clip), keys)
        self.assert_takes("norm", clip_grad="0.5")
