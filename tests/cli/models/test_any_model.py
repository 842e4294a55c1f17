"""`plan` on configs that are not built in, against the models that transformers makes of them."""

import json
import sys

import torch
import transformers
from harness import CommandTest
from optbench.models.building import NotBuiltError
from optbench.models.description import describe

PYTHON = ("--subject-python", sys.executable)

TEXT = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 2}
SIZES = TEXT | {"intermediate_size": 128, "num_attention_heads": 4}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 64}
IMAGES = {key: SIZES[key] for key in SIZES if key != "vocab_size"} | {"image_size": 32}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 64, "num_key_value_heads": 4}
ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}

CONFIGS = {
    "Qwen3MoeForCausalLM": DECODER | EXPERTS | {"num_experts": 4},
    "DeepseekV3ForCausalLM": SIZES | EXPERTS | LATENT | ROUTED,
    "GptOssForCausalLM": DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "Gemma3ForConditionalGeneration": {"text_config": DECODER, "vision_config": IMAGES},
    "MambaForCausalLM": TEXT,
    "T5ForConditionalGeneration": {"vocab_size": 256, "d_model": 64, "d_ff": 64, "num_layers": 2},
    "BertForMaskedLM": SIZES,
    "ViTForImageClassification": IMAGES,
    "LlamaForSequenceClassification": DECODER,
}


def trained_elements(model):
    return model.num_parameters(only_trainable=True)


class ModelTest(CommandTest):
    def saved(self, name, sizes=None, **changes):
        """Writes NAME/config.json as transformers does, and returns its model, with no weights."""
        kind = getattr(transformers, name)
        config = kind.config_class(**(sizes or CONFIGS[name]), architectures=[name])
        config.save_pretrained(self.folder / name)
        path = self.folder / name / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        with torch.device("meta"):
            return kind(config)

    def planned(self, *arguments):
        """The plan's cases by model, tp and ep, and its reasons for dropping others."""
        plan = json.loads(self.optbench("plan", *arguments, *PYTHON, "--json", "-").stdout)
        cases = {
            tuple(case["config"][key] for key in ("model", "tp", "ep")): case
            for case in plan["cases"]
        }
        return cases, "\n".join(entry["reason"] for entry in plan["dropped"])

    def own_code(self, name):
        """Puts code beside a config, which leaves the file `ran`. Returns the keys that name it."""
        (self.folder / name).mkdir(exist_ok=True)
        (self.folder / name / "own.py").write_text(f"open({str(self.folder / 'ran')!r}, 'w')\n")
        return {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}


class AnyModel(ModelTest):
    def test_counts_and_plans_are_transformers_own(self):
        models = {name: self.saved(name) for name in CONFIGS}
        deepseek = "DeepseekV3ForCausalLM"
        self.saved(deepseek, **self.own_code(deepseek))
        layouts = ("--tp", "1,2,4", "--ep", "1,2", "--dp", "2")
        cases, dropped = self.planned("--model", ",".join(models), *layouts)

        for (name, _, _), case in cases.items():
            self.assertEqual(case["ownership"]["elements"], trained_elements(models[name]), name)
        for name, model in models.items():
            warnings = str(cases[name, 2, 1]["warnings"])
            self.assertEqual("has no tp plan" in warnings, not model.tp_plan, name)
            self.assertEqual((name, 1, 2) in cases, bool(model.ep_plan), name)
            self.assertEqual(f"{name} has none" in dropped, not model.ep_plan, name)
            self.assertEqual("'auto_map' names is not run" in warnings, name == deepseek)
        self.assertIn("whole on each tp rank", str(cases["GptOssForCausalLM", 2, 1]["warnings"]))
        self.assertIn("tp 4 does not divide the 2 attention heads", dropped)
        self.assertFalse((self.folder / "ran").exists())

    def test_a_type_that_needs_its_own_code_is_not_built(self):
        with self.assertRaisesRegex(NotBuiltError, "the code that 'auto_map' names is never run"):
            describe({"model_type": "novel"} | self.own_code("novel"))
