"""--from on Hugging Face's trainers, torchtitan, torchtune, verl and recorded jobs."""

import json

from harness import ROOT
from recipe_harness import EXAMPLES, RecipeTest

DATA = ROOT / "tests/data"
PURE_BF16 = {"params_dtype": None, "main_params_dtype": "none", "main_grads_dtype": "bf16"}


class FrameworkTest(RecipeTest):
    def changed(self, path, more):
        """A sample, with further keys at its end."""
        return self.write(path.read_text() + more, path.name)


class Evidence(FrameworkTest):
    def test_each_sample_is_its_frameworks(self):
        for path, framework in {
            DATA / "recipes/axolotl.yaml": "axolotl",
            DATA / "recipes/llama-factory.yaml": "LLaMA-Factory",
            DATA / "recipes/torchtune.yaml": "torchtune",
            DATA / "recipes/verl.yaml": "verl",
            EXAMPLES / "trainer.yaml": "Hugging Face",
            EXAMPLES / "torchtitan.toml": "torchtitan",
            EXAMPLES / "bridge.yaml": "Megatron-Bridge",
            EXAMPLES / "nemo.yaml": "NeMo 2",
            EXAMPLES / "deepspeed.json": "DeepSpeed",
            EXAMPLES / "megatron.sh": "Megatron",
        }.items():
            found = self.planned(path)["from"]
            self.assertEqual((found["framework"], found["unapplied"]), (framework, []), path)

    def test_a_file_with_only_common_keys_is_nobodys(self):
        for name, text in [
            ("a.yaml", "optimizer: {lr: 1, clip_grad: 1}\nscheduler: {name: cosine}"),
            ("b.yaml", "train_batch_size: 8\ngradient_clipping: 1\nlearning_rate: 1"),
            ("c.toml", "[optimizer]\nlr = 1"),
            ("e.sh", "python -m mine.train --lr 1"),
            ("f.sh", "fairseq-train data --optimizer adam --lr 1 --clip-norm 0"),
            ("d.sh", "python train.py --lr 1 --weight-decay 0.1"),
        ]:
            self.assertIn("--framework", self.refusal(self.write(text, name)), name)
        self.assert_takes("d.sh", "--framework=megatron", lr="1", lr_decay_style="linear")
        self.assertIn("did you mean 'verl'", self.refusal("a.yaml", "--framework=verk"))

    def test_a_program_that_borrows_anothers_keys_is_refused_by_name(self):
        for text, name in [
            ("swift sft --train_type full --learning_rate 1 --num_train_epochs 1", "a.sh"),
            ('{"pipe_parallel_size": 1, "optimizer": {"type": "Adam"}}', "a.json"),
        ]:
            self.assertIn("whose files are not read", self.refusal(self.write(text, name)))


class Unapplied(FrameworkTest):
    START = "pretrain_gpt.py --lr 1e-3 --bf16 "

    def test_no_verdict_until_it_is_overridden_or_allowed(self):
        run = ("--from", self.write(self.START + "--freeze-LM"), "--steps", "2")
        report = self.report(*run, status=3)
        self.assertIn("--allow freeze-LM", report["cases"][0]["reason"])
        self.assertEqual(report["from"]["ignored"], [])
        allowed = self.report(*run, "--allow", "freeze-LM")["from"]["unapplied"]
        self.assertEqual([(one["key"], one["allowed"]) for one in allowed], [("--freeze-LM", True)])
        for way in ("--frozen-params=wte", "--set=freeze_lm=null"):
            self.assertEqual(self.report(*run, way)["from"]["replaced"], ["--freeze-LM"])
        self.assertIn("did you mean 'freeze_lm'", self.refusal("train.sh", "--allow=freeze_ln"))

    def test_a_failure_is_still_one(self):
        self.write(self.START + "--freeze-LM")
        lossy = ("--exp-avg-sq-dtype", "bf16", "--model", "256")
        self.report("--from", "train.sh", *lossy, status=1)

    def test_plan_minds_only_what_changes_memory(self):
        self.optbench("plan", "--from", self.write(self.START + "--embedding-min-norm 0.1"))
        for command in ("plan", "advise"):
            done = self.optbench(
                command, "--from", self.write(self.START + "--freeze-ViT"), "--model=64", status=3
            )
            self.assertIn("NO VERDICT", done.stdout)

    def test_megatrons_and_its_forks(self):
        for flags in [
            "--rmsnorm-weight-decay-mult 0.5",
            "--embedding-min-norm 0.1",
            "--ddp-num-buckets 8",
            "--megatron-fsdp-main-grads-dtype bf16",
            "--step-batch-size-schedule '0:8 1B:16'",
            "--expert-tensor-parallel-size 2 --num-experts 8",
            "--fp4-format e2m1",
            "--vision-lr-factor 0.1",
        ]:
            self.assertEqual(self.unapplied(self.write(self.START + flags)), flags.split()[:1])
        for flags in [
            "--num-distributed-optimizer-instances 1 --expert-tensor-parallel-size 1",
            "--no-load-optim --log-grad-norm --cuda-graph-warmup-steps 3",
        ]:
            self.assertEqual(self.unapplied(self.write(self.START + flags)), [])

    def test_a_key_of_the_model_counts_only_where_the_model_does(self):
        sizes = "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --vocab-size 64 --swiglu "
        self.write(self.START + sizes + "--num-key-value-heads 2")
        self.assertIn("kv_heads=2", self.planned("train.sh")["cases"][0]["config"]["model"])
        self.write(self.START + sizes + "--qk-layernorm")
        self.assertEqual(self.unapplied("train.sh"), [])
        self.optbench("plan", "--from", "train.sh", status=3)
        self.assertIn(
            "--qk-layernorm", self.planned("train.sh", "--model=tiny")["from"]["replaced"]
        )

    def test_a_short_fp16_run_starts_from_a_settled_scale(self):
        self.write("--lr 1e-3 --fp16")
        self.assert_takes("train.sh", initial_loss_scale=None)
        (case,) = self.report("--from", "train.sh", "--steps", "4")["cases"]
        self.assertEqual(case["config"]["initial_loss_scale"], 65536)


class HuggingFace(FrameworkTest):
    def arguments(self, **keys):
        return self.write(json.dumps({"output_dir": "o", "num_train_epochs": 1, **keys}), "a.json")

    def test_a_command_line_is_not_megatrons(self):
        self.write("python run_clm.py --bf16 --learning_rate 0.5 --num_train_epochs 1")
        self.assert_takes("train.sh", lr="0.5", params_dtype="fp32", weight_decay="0")

    def test_formats(self):
        self.assert_takes(self.arguments(dtype="bfloat16"), **PURE_BF16, exp_avg_sq_dtype="bf16")
        self.assert_takes(
            self.arguments(fp16=True),
            params_dtype="fp32",
            initial_loss_scale="65536",
            loss_scale_window="2000",
        )
        self.assertIn("--params-dtype", self.refusal(self.arguments(dtype="auto")))

    def test_what_is_not_applied(self):
        for keys in [
            {"use_peft": True},
            {"optim_args": "a=1"},
            {"lr_scheduler_type": "reduce_lr_on_plateau"},
        ]:
            file = self.arguments(**{"use_peft": False, "lora_r": 8, **keys})
            self.assertEqual(self.unapplied(file), list(keys))
        self.assertIn("Give --optimizer", self.refusal(self.arguments(optim="galore_adamw")))
        self.assertIn("--set train_iters", self.refusal(self.arguments(warmup_steps=5)))

    def test_deepspeed_supplies_the_formats_and_may_leave_the_optimizer(self):
        self.assert_takes(
            EXAMPLES / "trainer.yaml",
            lr="0.0003",
            clip_grad="0.5",
            decay_policy=None,
            params_dtype=None,
            main_grads_dtype="bf16",
            exp_avg_dtype=None,
            lr_decay_iters="20000",
            use_distributed_optimizer="true",
        )

    def test_the_deepspeed_file_is_looked_for_above_the_recipe(self):
        (self.folder / "job/configs").mkdir(parents=True)
        sample = (DATA / "recipes/llama-factory.yaml").read_text()
        recipe = self.write(sample + "deepspeed: configs/ds.json", "job/configs/a.yaml")
        self.assertIn("Give --set deepspeed=VALUE", self.refusal(recipe))
        self.write('{"bf16": {"enabled": "auto"}, "gradient_clipping": 3}', "job/configs/ds.json")
        self.assert_takes(recipe, params_dtype=None, clip_grad="3")
        self.assertIn("reads", self.refusal(recipe, "--json=job/configs/ds.json", command="plan"))

    def test_llama_factory(self):
        sample = DATA / "recipes/llama-factory.yaml"
        self.assert_takes(sample, params_dtype="fp32", lr_warmup_fraction="0.25")
        self.assert_takes(self.changed(sample, "pure_bf16: true"), **PURE_BF16)
        self.assert_takes(
            self.changed(sample, "tensor_model_parallel_size: 2\nmixed_precision: bf16_mixed"),
            params_dtype=None,
            main_params_dtype=None,
            tp="2",
            use_distributed_optimizer="true",
        )
        lora = self.write(sample.read_text().replace("finetuning_type: full", ""), "a.yaml")
        self.assertEqual(self.unapplied(lora), ["finetuning_type"])

    def test_axolotl(self):
        sample = DATA / "recipes/axolotl.yaml"
        self.assert_takes(
            sample,
            **PURE_BF16,
            exp_avg_dtype="8bit",
            lr_decay_style="cosine",
            min_lr="1e-05",
            lr_warmup_iters="30",
        )
        more = "adapter: lora\nunfrozen_parameters: [a, b]"
        self.assertEqual(
            self.unapplied(self.changed(sample, more)), ["adapter", "unfrozen_parameters"]
        )


class Others(FrameworkTest):
    def test_torchtitan(self):
        sample = EXAMPLES / "torchtitan.toml"
        self.assert_takes(
            sample,
            params_dtype="fp32",
            adam_beta2="0.95",
            weight_decay="0.1",
            decay_policy="all",
            lr_decay_style="cosine",
            min_lr="3.75e-05",
            dp="8",
            tp="2",
        )
        self.assert_takes(
            sample,
            "--set=decay_ratio=0.25",
            "--set=decay_type=sqrt",
            lr_decay_style="wsd",
            lr_wsd_decay_iters="5000",
            lr_wsd_decay_style="minus_sqrt",
        )
        for text, words in [
            ("[a]\nb = ", "line 2: not TOML"),
            ("a." * 100 + "a = 1", "64 deep"),
            ("a." * 100_000 + "a = 1", "too deep"),
        ]:
            self.assertIn(words, self.refusal(self.write(text, "a.toml")))

    def test_torchtune(self):
        sample = DATA / "recipes/torchtune.yaml"
        self.assert_takes(
            sample, **PURE_BF16, exp_avg_sq_dtype="bf16", clip_grad="0", lr_decay_style=None
        )
        cosine = (
            "max_steps_per_epoch: 300\nlr_scheduler:\n  num_warmup_steps: 7\n"
            "  _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup"
        )
        self.assert_takes(self.changed(sample, cosine), lr_warmup_iters="7", lr_decay_iters="600")
        lora = self.write(sample.read_text().replace(".llama3_8b", ".lora_llama3_8b"), "a.yaml")
        self.assertEqual(self.unapplied(lora), ["model._component_"])

    def test_verl_passes_only_some_keys_to_megatron(self):
        sample = DATA / "recipes/verl.yaml"
        self.assert_takes(
            sample,
            lr="4e-05",
            adam_beta2=None,
            exp_avg_dtype=None,
            lr_warmup_fraction="0.125",
            lr_decay_iters="800",
            tp="2",
            dp="4",
        )
        self.assert_takes(sample, "--set=use_precision_aware_optimizer=1", exp_avg_dtype="bf16")
        text = sample.read_text().replace("      exp_avg_dtype: bf16\n", "")
        self.assert_takes(
            self.write(text.replace("strategy: megatron", "strategy: fsdp"), "a.yaml"),
            adam_beta2="0.95",
            params_dtype="fp32",
            decay_policy="all",
            lr_warmup_iters="100",
        )
        self.write(text.replace("strategy: megatron", "strategy: veomni"), "a.yaml")
        self.assertIn("veomni engine is not read", self.refusal("a.yaml"))


class NothingLost(FrameworkTest):
    def test_a_trainers_flag_is_unapplied_only_where_it_changes_something(self):
        for flags, keys in {
            "--lora_enable True --lora_r 8": ["--lora_enable"],
            "--lora_enable False --lora_r 8": [],
            "--lora_rank 8": ["--lora_rank"],
            "--use_peft False --lora_rank 8": [],
            "--config sft.yaml": ["--config"],
            "--config_name gpt2": [],
            "--vision_lr 0": ["--vision_lr"],
            "--min_lr 0": [],
            "--tune_mm_vision False": ["--tune_mm_vision"],
            "--tune_mm_vision True": [],
            "--fsdp 'full_shard,offload'": ["fsdp"],
            "--fsdp full_shard": [],
            "--fp16_opt_level O1": [],
        }.items():
            script = self.write(f"python a.py --num_train_epochs 1 --learning_rate 1 {flags}")
            self.assertEqual(self.unapplied(script), keys, flags)

    def test_a_null_norm_clips_nothing_and_trls_default_lr_is_not_guessed(self):
        common = "output_dir: o\nnum_train_epochs: 1\n"
        self.assert_takes(self.write(common + "max_grad_norm: null", "a.yaml"), clip_grad="0")
        self.assertEqual(self.unapplied("a.yaml"), [])
        self.write(common + "dataset_name: d", "a.yaml")
        self.assertEqual(self.unapplied("a.yaml"), ["learning_rate"])
        self.assertEqual(self.unapplied("a.yaml", "--set=learning_rate=1e-6"), [])

    def test_only_axolotls_plugins_of_kernels_are_harmless(self):
        sample = DATA / "recipes/axolotl.yaml"
        for plugin, keys in {"liger.Liger": [], "spectrum.Spectrum": ["plugins"]}.items():
            file = self.changed(sample, f"plugins: [axolotl.integrations.{plugin}Plugin]")
            self.assertEqual(self.unapplied(file), keys)

    def test_verls_override_of_the_decay_wins(self):
        optim = "{lr: 1, weight_decay: 0.5, override_optimizer_config: {weight_decay: 0.0}}"
        text = f"actor_rollout_ref: {{actor: {{strategy: fsdp, optim: {optim}}}}}"
        self.assert_takes(self.write(text, "a.yaml"), weight_decay="0")
        self.assertEqual(self.unapplied("a.yaml"), [])


class RecordedJobs(FrameworkTest):
    def test_a_trace_gives_back_the_settings_of_its_run(self):
        settings = {
            "lr": "0.02",
            "weight_decay": "0.25",
            "adam_beta2": "0.9",
            "clip_grad": "0.5",
            "exp_avg_dtype": "bf16",
            "lr_warmup_iters": "3",
            "lr_decay_style": "cosine",
            "lr_decay_iters": "40",
        }
        flags = [f"--{axis.replace('_', '-')}={value}" for axis, value in settings.items()]
        self.report(*flags, "--steps=8", "--trace=trace")
        self.assert_takes("trace", **settings, decay_policy="matrices")
        self.assertEqual(self.unapplied("trace"), [])

    def test_what_a_trace_shows_and_no_flag_has_is_unapplied(self):
        flags = ("--lr-decay-style=inverse-square-root", "--lr-overrides=wte=0.5", "--steps=6")
        self.report(*flags, "--trace=trace")
        self.assertEqual(self.unapplied("trace"), ["lr", "schedule"])

    def test_a_decay_that_rises_is_not_taken_for_a_constant(self):
        flags = ("--weight-decay-incr-style=linear", "--start-weight-decay=0.1", "--steps=4")
        self.report(*flags, "--end-weight-decay=0.5", "--trace=trace")
        self.assertEqual(self.unapplied("trace"), ["weight_decay"])

    def test_the_recorders_log_gives_the_schedule(self):
        self.assert_takes(DATA / "traces/recorder-restart", lr="0.01", lr_decay_iters="10")

    def test_a_folder_of_neither(self):
        self.assertIn("no trace and no checkpoint", self.refusal("."))
