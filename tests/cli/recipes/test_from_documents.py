"""--from on YAML and JSON."""

import json

from recipe_harness import EXAMPLES, RecipeTest

SHARED = {"lr": "0.0003", "weight_decay": "0.1", "adam_beta2": "0.95", "lr_warmup_iters": "50"}
SHARED |= {"lr_decay_style": "cosine", "use_distributed_optimizer": "true", "dp": "2"}


class Examples(RecipeTest):
    def test_bridge(self):
        self.assert_takes(
            EXAMPLES / "bridge.yaml",
            **SHARED,
            tp="2",
            exp_avg_sq_dtype="bf16",
            main_params_dtype=None,
            main_grads_dtype=None,
            lr_decay_iters="20000",
            adam_eps=None,
        )

    def test_lion_takes_each_frameworks_betas(self):
        for text, name, beta1, beta2 in (
            ("pretrain_gpt.py --optimizer lion --lr 1e-4", "a.sh", "0.95", "0.98"),
            ("pretrain_gpt.py --optimizer lion --lr 1e-4 --lion-beta1 0.8", "b.sh", "0.8", "0.98"),
            ("model: {optim: {name: lion, lr: 1, betas: [0.8, 0.7]}}", "e.yaml", "0.8", "0.7"),
            ('{"optimizer": {"type": "Lion"}}', "c.json", None, "0.999"),
            (
                '{"optimizer": {"type": "Lion", "params": {"betas": [0.8, 0.7]}}}',
                "d.json",
                "0.8",
                "0.7",
            ),
        ):
            self.assert_takes(
                self.write(text, name),
                optimizer="lion",
                lion_beta1=beta1,
                lion_beta2=beta2,
                adam_beta1=None,
            )

    def test_nemo_2(self):
        self.assert_takes(
            EXAMPLES / "nemo.yaml",
            **SHARED,
            tp="2",
            adam_eps="1e-05",
            lr_decay_iters="19000",
            min_lr="3e-05",
        )

    def test_deepspeed(self):
        self.assert_takes(
            EXAMPLES / "deepspeed.json",
            **SHARED,
            params_dtype="fp16",
            main_grads_dtype="fp16",
            initial_loss_scale="4096",
            clip_grad="0.5",
            decay_policy="all",
        )


BRIDGE = "--framework=megatron-bridge"


class Yaml(RecipeTest):
    def yaml(self, text):
        return self.write(text, "recipe.yaml")

    def test_nemo_1(self):
        self.yaml(
            "trainer: {precision: 16, gradient_clip_val: 2, max_steps: 1_000}\n"
            "model:\n  megatron_amp_O2: true\n"
            "  optim: {name: fused_adam, lr: 2e-4, betas: [0.9, 0.98],\n"
            "    sched: {name: CosineAnnealing, warmup_steps: 5}}"
        )
        self.assert_takes(
            "recipe.yaml",
            params_dtype="fp16",
            clip_grad="2",
            adam_beta2="0.98",
            lr_decay_iters="1000",
            weight_decay="0",
        )

    def test_nemo_1s_state_and_autocast(self):
        self.yaml(
            "trainer: {precision: bf16}\nmodel:\n  megatron_amp_O2: true\n"
            "  do_layer_norm_weight_decay: true\n"
            "  optim: {name: distributed_fused_adam, lr: 1, dtype: bf16, adam_w_mode: false}"
        )
        self.assert_takes(
            "recipe.yaml",
            exp_avg_sq_dtype="bf16",
            main_params_dtype="none",
            decay_policy="all",
            decoupled_weight_decay="false",
        )
        self.yaml("trainer: {precision: 16}\nmodel: {optim: {name: adamw, lr: 1}}")
        self.assert_takes(
            "recipe.yaml", params_dtype="fp32", loss_scale="dynamic", weight_decay=None
        )

    def test_nemo_1s_resolvers_and_tokenizer(self):
        self.yaml(
            "model:\n  optim: {name: adamw, lr: 1}\n  tokenizer: {type: GPT2BPETokenizer}\n"
            "  num_layers: 2\n  hidden_size: 16\n  num_attention_heads: 2\n"
            "  max_position_embeddings: ${training.model.hidden_size}\n"
            "  ffn_hidden_size: ${multiply:3, ${.hidden_size}}"
        )
        model = self.planned("recipe.yaml")["cases"][0]["config"]["model"]
        for size in ("ffn=48", "vocab=50257", "positions=16"):
            self.assertIn(size, model)

    def test_nemo_drops_to_its_floor_if_no_steps_are_left_for_a_decay(self):
        self.yaml(
            "trainer: {max_steps: 100}\nmodel: {optim: {name: adamw, lr: 1,\n"
            "  sched: {name: CosineAnnealing, warmup_steps: 5, constant_steps: 5000}}}"
        )
        self.assert_takes("recipe.yaml", lr_warmup_iters="5", lr_decay_iters="6")
        self.yaml(
            "trainer: {max_steps: 100}\nmodel: {optim: {name: adamw, lr: 1,\n"
            "  sched: {name: CosineAnnealing, warmup_ratio: 0.25, constant_steps: 50}}}"
        )
        self.assert_takes("recipe.yaml", lr_warmup_iters="25", lr_decay_iters="50")

    def test_what_it_cannot_see_or_do_is_unapplied(self):
        whole = "optimizer: {lr: 1, _target_: megatron.OptimizerConfig}\n"
        for text, keys in [
            ("optimizer: {lr: 1}\ntrain: {train_iters: 5}", ["recipe"]),
            (whole + "defaults: [_self_]\npeft: null", []),
            (whole + "defaults: [base, _self_]", ["defaults"]),
            (whole + "peft: {_target_: LoRA, dim: 8}", ["peft"]),
            (whole + "mixed_precision: bf16_with_nvfp4_mixed", ["fp4"]),
            (whole.replace("lr: 1", "lr: 1, adam_bta2: 0.9"), ["optimizer.adam_bta2"]),
            (
                "optim: {config: {lr: 1, _target_: a}}\ntrainer: {strategy: {fsdp: megatron}}",
                ["trainer.strategy.fsdp"],
            ),
        ]:
            self.assertEqual(self.unapplied(self.yaml(text)), keys, text)
        warnings = self.planned(self.yaml(whole))["cases"][0]["warnings"]
        self.assertIn("no 16-bit weights", str(warnings))

    def test_a_saved_configuration(self):
        self.yaml(
            "base: &base {lr: 1, adam_eps: 1e-6}\noptimizer:\n  <<: *base\n  lr: '1e-4'\n"
            "  exp_avg_dtype: {_call_: false, _target_: torch.bfloat16}\n  loss_scale: null\n"
            "  hook: !!python/object/apply:os.system [touch x]\n"
            "mixed_precision: {bf16: True, fp8: hybrid, fp8_param_gather: yes,\n"
            "  grad_reduce_in_fp32: false}"
        )
        self.assert_takes(
            "recipe.yaml",
            lr="0.0001",
            adam_eps="1e-06",
            exp_avg_dtype="bf16",
            fp8_recipe="tensorwise",
            fp8_param_gather="true",
            main_grads_dtype="bf16",
        )

    def test_a_preset_wins_over_the_sections(self):
        self.yaml("mixed_precision: bf16-with-mxfp8-mixed\noptimizer: {lr: 1, fp16: true}")
        self.assert_takes(
            "recipe.yaml", params_dtype=None, fp8_recipe="mxfp8", fp8_param_gather="true"
        )
        self.yaml("mixed_precision: nanov2_bf16_with_fp8_current_scaling_mixed\noptimizer: {lr: 1}")
        self.assert_takes("recipe.yaml", fp8_recipe="blockwise", fp8_param_gather="true")

    def test_what_is_open_is_asked_for(self):
        for value, answer in [
            ("???", "optimizer.lr"),
            ("${oc.env:RATE}", "RATE"),
            ("${mul:1,2}", "lr"),
            ("${optimizer.lr}", "lr"),
        ]:
            self.assertIn("--lr", self.refusal(self.yaml(f"optimizer:\n  lr: {value}"), BRIDGE))
            self.assert_takes("recipe.yaml", BRIDGE, "--set", f"{answer}=0.5", lr="0.5")

    def test_refusals(self):
        for text, words in [
            ("optimizer:\n  lr: 1\n  lr: 2", "line 3: key 'lr' appears twice"),
            ("optimizer: {lr: 1, LR: 2}", "appears twice"),
            ("optimizer: {lr: 1, optimizer: soap}", "unknown value 'soap'"),
            ("optimizer: {lr: 1, bf16: perhaps}", "not true or false"),
            ("optimizer: {lr: 1}\nmixed_precision: bf16_mixd", "did you mean 'bf16_mixed'"),
            ("optimizer: {lr: 1}\n---\noptimizer: {lr: 2}", "second document"),
            ("optimizer:\n\tlr: 1", "line 2: not YAML"),
        ]:
            self.assertIn(words, self.refusal(self.yaml(text), BRIDGE), text)
        self.assertIn("never run", self.refusal(self.write("import nemo", "recipe.py")))

    def test_the_extension_gives_the_syntax(self):
        for text in ("optimizer:\n  lr: 1", '{\n  "optimizer": {"lr": 1}\n}'):
            self.assertIn("name ends in .yaml", self.refusal(self.write(text, "recipe.txt")))
            self.assert_takes(self.write(text, "recipe.YML"), BRIDGE, lr="1")


class DeepSpeed(RecipeTest):
    def config(self, params=None, kind="Adam", **sections):
        optimizer = {"type": kind, "params": params or {}}
        return self.write(json.dumps({"optimizer": optimizer, **sections}), "ds.json")

    def test_its_defaults(self):
        self.assert_takes(
            self.config(),
            weight_decay="0",
            params_dtype="fp32",
            use_distributed_optimizer=None,
            lr_decay_style=None,
        )
        self.assert_takes(self.config({"adam_w_mode": False}), decoupled_weight_decay="false")
        self.assert_takes(self.config({"adam_w_mode": False}, "AdamW"), decoupled_weight_decay=None)
        self.assert_takes(self.config({"lr": 0.5}, "SGD"), optimizer="sgd", sgd_momentum="0")
        narrow = {
            "enabled": True,
            "bf16_master_weights_and_grads": True,
            "bf16_optimizer_states": True,
        }
        self.assert_takes(
            self.config(bf16=narrow),
            main_params_dtype="none",
            exp_avg_dtype="bf16",
            main_grads_dtype="bf16",
        )
        halved = self.config({"fp32_optimizer_states": False}, bf16={"enabled": True})
        self.assert_takes(halved, exp_avg_dtype="bf16")
        scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.25}}
        self.assert_takes(
            self.config({"lr": 1}, scheduler=scheduler), lr="0.25", lr_warmup_iters="1000"
        )

    def test_auto_is_asked_for_all_at_once(self):
        self.config(
            {"lr": "auto", "betas": "auto"},
            bf16={"enabled": "auto"},
            fp16={"enabled": "auto"},
            train_batch_size="auto",
        )
        flags = {
            "--lr": "0.5",
            "--adam-beta1": "0.8",
            "--adam-beta2": "0.9",
            "--params-dtype": "fp16",
        }
        message = self.refusal("ds.json")
        for flag in flags:
            self.assertIn(flag, message)
        self.assert_takes(
            "ds.json",
            *(word for pair in flags.items() for word in pair),
            loss_scale="dynamic",
            main_grads_dtype="fp16",
        )

    def test_an_unknown_key_of_the_optimizer_is_an_error(self):
        self.assertIn("did you mean 'params.eps'", self.refusal(self.config({"epsi": 1})))
        self.assertIn("unknown value 'MuSGD'", self.refusal(self.config({"k": 1}, "MuSGD")))
