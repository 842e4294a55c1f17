"""--from on Muon and Adafactor, and on rules whose settings it does not read."""

import json

from recipe_harness import RecipeTest

MUON = "pretrain_gpt.py --lr 1e-3 --bf16 --optimizer muon "


class MegatronMuon(RecipeTest):
    def test_the_flags_and_the_class_have_different_momenta(self):
        self.assert_takes(self.write(MUON), optimizer="muon", muon_momentum="0.9", muon_eps=None)
        for text in ("optimizer: {%s, adam_eps: 1}", "optim: {config: {%s}}"):
            recipe = self.write(text % "lr: 1, optimizer: muon", "a.yaml")
            self.assert_takes(recipe, optimizer="muon", muon_momentum=None, muon_nesterov=None)

    def test_each_setting(self):
        settings = {
            "muon_momentum": "0.8",
            "muon_nesterov": "true",
            "muon_num_ns_steps": "7",
            "muon_coefficient_type": "polar_express",
            "muon_scale_mode": "unit_rms_norm",
            "muon_extra_scale_factor": "0.2",
            "muon_split_qkv": "false",
            "muon_tp_mode": "blockwise",
            "adam_beta2": "0.9",
        }
        flags = (
            "--muon-momentum 0.8 --muon-nesterov --muon-num-ns-steps 7 --muon-coefficient-type "
            "polar_express --muon-scale-mode unit_rms_norm --muon-extra-scale-factor 0.2 "
            "--muon-no-split-qkv --muon-tp-mode blockwise --adam-beta2 0.9 --muon-use-syrk "
            "--tensor-model-parallel-size 2"
        )
        self.assert_takes(self.write(MUON + flags), **settings)
        bridge = {
            "optimizer": {"lr": 1, "optimizer": "muon", **settings},
            "model": {"tensor_model_parallel_size": 2},
        }
        self.assert_takes(self.write(json.dumps(bridge), "a.json"), **settings)
        self.assert_takes(self.write(MUON + "--muon-use-nesterov"), muon_nesterov="true")

    def test_the_scalar_optimizer_takes_its_own_settings(self):
        self.assert_takes(
            self.write(MUON + "--muon-scalar-optimizer lion --adam-beta2 0.9"),
            muon_scalar_optimizer="lion",
            lion_beta2="0.98",
            adam_beta2=None,
        )

    def test_dist_muon_shards_the_state(self):
        self.assert_takes(self.write(MUON), use_distributed_optimizer=None)
        for text in (MUON.replace("muon", "dist_muon"), MUON + "--use-distributed-optimizer"):
            self.assert_takes(self.write(text), optimizer="muon", use_distributed_optimizer="true")

    def test_what_cannot_be_run_is_asked_for(self):
        for flags, words, answer in [
            ("--muon-coefficient-type cubic5", "'cubic5'", "--muon-coefficient-type=aol"),
            (
                "--muon-tp-mode auto --tensor-model-parallel-size 2",
                "'auto'",
                "--muon-tp-mode=distributed",
            ),
            ("--muon-nestrov", "did you mean 'nesterov'", "--set=muon_nestrov=null"),
        ]:
            self.assertIn(words, self.refusal(self.write(MUON + flags)))
            self.assert_takes("train.sh", answer, optimizer="muon")

    def test_what_changes_the_rule_is_unapplied(self):
        for flags in ("--muon-fp32-matmul-prec high", "--muon-split-qkv-per-head"):
            self.assertEqual(self.unapplied(self.write(MUON + flags)), flags.split()[:1])
        usual = self.write(MUON + "--muon-fp32-matmul-prec medium")
        self.assertEqual(self.unapplied(usual), [])

    def test_muons_settings_mean_nothing_to_adam(self):
        text = "optimizer: {lr: 1, muon_future: 1, muon_tp_mode: auto, muon_split_mla_qkv: true}"
        self.assertEqual(self.unapplied(self.write(text, "a.yaml")), ["recipe"])

    def test_a_bare_key_is_not_muons(self):
        text = (
            "optimizer: {lr: 1, optimizer: muon, momentum: 0.5, ns_steps: 2, adam_eps: 1, eps: 2}"
        )
        self.assert_takes(
            self.write(text, "a.yaml"), muon_momentum=None, muon_num_ns_steps=None, muon_eps=None
        )


class DeepSpeed(RecipeTest):
    def config(self, kind, sections=None, **params):
        optimizer = {"type": kind, "params": params}
        return self.write(json.dumps({"optimizer": optimizer, **(sections or {})}), "ds.json")

    def test_muons_defaults(self):
        self.assert_takes(
            self.config("Muon"),
            lr="0.02",
            decoupled_lr="0.0003",
            weight_decay="0",
            muon_momentum=None,
            muon_nesterov="true",
            muon_coefficient_type="simple",
            muon_scale_mode="shape_scaling",
            muon_split_qkv="false",
            adam_beta2="0.95",
            adam_eps="1e-10",
        )
        sharded = self.config("Muon", {"tensor_parallel": {"autotp_size": 2}})
        self.assert_takes(sharded, muon_tp_mode="blockwise")

    def test_each_half_of_muon_takes_its_keys(self):
        self.assert_takes(
            self.config("Muon", lr=0.5, momentum=0.8, eps=1e-3, betas=[0.7, 0.6]),
            lr="0.5",
            decoupled_lr=None,
            muon_momentum="0.8",
            muon_eps="1e-07",
            adam_eps="0.001",
            adam_beta1="0.7",
        )
        self.assert_takes(self.config("Muon", lr=0.5, muon_lr=2), lr="2", decoupled_lr="0.5")
        self.assert_takes(self.config("Muon", lr=0.5, adam_lr=2), lr="0.5", decoupled_lr="2")
        self.assert_takes(self.config("Muon", lr="auto"), "--lr=2", lr="2", decoupled_lr=None)
        warm_up = {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.25}}}
        self.assert_takes(self.config("Muon", warm_up, adam_lr=2), lr="0.25", decoupled_lr=None)

    def test_where_its_muon_differs_is_unapplied(self):
        self.assertEqual(
            self.unapplied(self.config("Muon", {"zero_optimization": {"stage": 1}})),
            ["optimizer.params.ns_method", "optimizer.params.adam_lr", "zero_optimization.stage"],
        )
        self.assertEqual(self.unapplied(self.config("Muon", lr=1, ns_method="standard")), [])

    def test_a_key_of_another_rule_is_an_error(self):
        for kind, key in [
            ("Muon", "nesterov"),
            ("Muon", "ns_steps"),
            ("Adam", "momentum"),
            ("Adam", "alpha"),
            ("Lion", "d"),
            ("Adafactor", "relative_step"),
        ]:
            self.assertIn(
                f"unknown key 'optimizer.params.{key}'", self.refusal(self.config(kind, **{key: 1}))
            )

    def test_a_flag_may_put_another_rule_in_place_of_the_files(self):
        self.config("Adam", eps=1e-3)
        self.assert_takes("ds.json", "--optimizer=muon", muon_eps=None, adam_eps="0.001")
        self.config("Muon", momentum=0.5, ns_method="gram", adam_lr=1)
        self.assert_takes("ds.json", "--optimizer=lion", optimizer="lion", decoupled_lr=None)

    def test_a_rule_that_optbench_only_shares_a_name_with_is_refused(self):
        self.assertIn("and not for lamb", self.refusal(self.config("Lamb", max_coeff=0.3)))

    def test_adafactor_is_pytorchs(self):
        self.assert_takes(
            self.config("Adafactor", eps=[None, 0.5], d=2),
            lr="0.01",
            adafactor_form=None,
            adafactor_eps1=None,
            adafactor_eps2="0.5",
            adafactor_d="2",
        )
        sharded = self.config("Adafactor", {"zero_optimization": {"stage": 1}})
        self.assertEqual(self.unapplied(sharded), ["zero_optimization.stage"])


class Nemo1(RecipeTest):
    def optim(self, keys):
        return self.write(f"model: {{optim: {{{keys}}}}}", "a.yaml")

    def test_adafactor_has_fairseqs_keys(self):
        self.assert_takes(
            self.optim("name: adafactor, lr: 0.5, relative_step: false, clip_threshold: 2"),
            lr="0.5",
            adafactor_form="transformers",
            adafactor_eps1="1e-30",
            adafactor_d="2",
            adafactor_relative_step="false",
        )

    def test_relative_steps_take_no_lr(self):
        self.assert_takes(self.optim("name: adafactor, lr: null"), lr="0.01")
        self.assert_takes(self.optim("name: adafactor, warmup_init: true"), lr="1e-06")
        self.assertIn("refuses an lr", self.refusal(self.optim("name: adafactor, lr: 1")))

    def test_it_has_no_muon(self):
        self.assertIn("and not for muon", self.refusal(self.optim("name: muon, lr: 1")))
