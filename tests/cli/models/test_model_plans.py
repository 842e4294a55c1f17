"""Models that transformers builds: their shards against its own, runs on them, and bad configs."""

import json

import torch
from optbench.models.building import NotBuiltError
from optbench.models.description import describe
from test_any_model import CONFIGS, DECODER, PYTHON, SIZES, TEXT, ModelTest, trained_elements
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

MOE = "Qwen3MoeForCausalLM"
PACKED = {
    "Llama4ForCausalLM": DECODER | {"num_local_experts": 4, "intermediate_size_mlp": 128},
    "Phi3ForCausalLM": SIZES | {"pad_token_id": 0},
}


def shard(model, plan, mesh):
    """Cuts the model's parameters by transformers' own code, as for the mesh's first rank."""
    names = dict(model.named_parameters(remove_duplicate=False))
    for name, style in model._expand_parallel_plan(plan).items():
        if name in names:
            owner, _, last = name.rpartition(".")
            ALL_PARALLEL_STYLES[style].shard_param(model.get_submodule(owner), last, mesh)


def local(param):
    return param.to_local() if isinstance(param, DTensor) else param


def padded(count, unit):
    return count + -count % unit


class Shards(ModelTest):
    def setUp(self):
        super().setUp()
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        self.addCleanup(torch.distributed.destroy_process_group)
        self.mesh = init_device_mesh("cpu", (2,))

    def test_a_rank_holds_what_transformers_gives_it(self):
        names = (MOE, "DeepseekV3ForCausalLM", "GptOssForCausalLM", *PACKED)
        for name in names:
            self.saved(name, PACKED.get(name))
        layouts = ("--tp", "1,2", "--ep", "1,2", "--dp", "2", "--params-dtype", "fp32")
        cases, _ = self.planned("--model", ",".join(names), *layouts)
        self.assertEqual(len(cases), 16)
        for (name, tp, ep), case in cases.items():
            model = self.saved(name, PACKED.get(name))
            shard(model, model.tp_plan if tp > 1 else {}, self.mesh)
            shard(model, model.ep_plan if ep > 1 else {}, self.mesh)
            # As in Megatron's buffers, a parameter is padded to 64 elements and a bucket to 128.
            held = sum(padded(local(param).numel(), 64) for param in model.parameters())
            self.assertEqual(
                case["ranks"]["parameters_bytes"][0], 4 * padded(held, 128), case["id"]
            )

    def test_tp_cuts_the_dimensions_that_transformers_cuts(self):
        for name, sizes in (CONFIGS | PACKED).items():
            model = self.saved(name, sizes)
            described = describe(json.loads((self.folder / name / "config.json").read_text()))
            shard(model, model.tp_plan, self.mesh)
            for tensor in described["tensors"]:
                if "cut" in tensor:
                    tensor["shape"][tensor["cut"]] //= 2
                held = local(model.get_parameter(tensor["name"]))
                self.assertEqual(tensor["shape"], list(held.shape), tensor["name"])


class Runs(ModelTest):
    def test_every_layout_has_one_ranks_digest(self):
        names = (MOE, "Gemma3ForConditionalGeneration", "Llama4ForCausalLM")
        for name in names:
            self.saved(name, PACKED.get(name))
        layouts = [{}, {"tp": 2, "pp": 2}, {"tp": 2, "dp": 2, "ep": 2}]
        suite = {"model": names, "steps": 2, "microbatches": 2, "cases": layouts}
        suite |= {"sequence_parallel": True, "use_distributed_optimizer": True, "backend": "cpu"}
        (self.folder / "layouts.json").write_text(json.dumps(suite))
        cases = self.report("layouts.json", "--clip-grad", "0.25", *PYTHON)["cases"]
        self.assertEqual(len(cases), 7)
        self.assertEqual(len({case["digest"] for case in cases}), len(names))
        self.assertIn("--subject-python", cases[0]["repro"])

    def test_embeddings_and_ties_need_no_usual_name(self):
        name = "T5ForConditionalGeneration"
        # At this width, no buffer needs padding.
        model = self.saved(name, CONFIGS[name] | {"d_model": 128})
        cases, _ = self.planned("--model", name, "--pp", "2", "--params-dtype", "fp32")
        self.assertEqual(
            sum(cases[name, 1, 1]["ranks"]["parameters_bytes"]),
            4 * (trained_elements(model) + model.shared.weight.numel()),
        )
        groups = self.optbench(
            "list", "--groups", "--model", name, "--decoupled-lr", "0.5", *PYTHON
        )
        self.assertRegex(groups.stdout, r"lr 0\.5,.*: 1 tensor.*\n +shared\.weight\n")


class Configs(ModelTest):
    def test_the_built_in_types_are_transformers_own(self):
        biased = DECODER | {"attention_bias": True, "mlp_bias": True}
        names = [f"{kind}ForCausalLM" for kind in ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3")]
        models = {name: self.saved(name, biased) for name in names}
        models["GPT2LMHeadModel"] = self.saved("GPT2LMHeadModel", SIZES)
        models["Qwen3Model"] = self.saved("Qwen3Model", DECODER)
        models["Mamba2ForCausalLM"] = self.saved(
            "Mamba2ForCausalLM", TEXT | {"num_heads": 2, "n_groups": 1}
        )
        cases, _ = self.planned("--model", ",".join(models))
        for name, model in models.items():
            self.assertEqual(cases[name, 1, 1]["ownership"]["elements"], trained_elements(model))

    def test_the_prefix_gives_every_part_of_a_nested_config(self):
        name = "LlavaForConditionalGeneration"
        parts = {"text_config": DECODER, "vision_config": CONFIGS["ViTForImageClassification"]}
        model = self.saved(name, parts)
        (self.folder / "suites").mkdir()
        suite = {"model": [f"../{name}", f"transformers:../{name}"]}
        (self.folder / "suites/both.json").write_text(json.dumps(suite))
        language, whole = self.planned("suites/both.json")[0].values()
        self.assertIn("only the config's language model", str(language["warnings"]))
        self.assertEqual(whole["ownership"]["elements"], trained_elements(model))
        self.assertEqual(whole["warnings"], [])

    def test_a_config_with_no_class_says_which_was_taken(self):
        model = self.saved("BertForMaskedLM", architectures=None)
        (case,) = self.planned("--model", "BertForMaskedLM")[0].values()
        self.assertEqual(case["ownership"]["elements"], trained_elements(model))
        self.assertIn("taken for a BertForMaskedLM", str(case["warnings"]))

    def test_a_type_that_needs_its_own_code_is_refused(self):
        config = {"model_type": "novel", "trust_remote_code": True} | self.own_code("novel")
        (self.folder / "novel/config.json").write_text(json.dumps(config))
        refusal = self.optbench("plan", "--model", "novel", *PYTHON, status=2).stderr
        self.assertIn("the code that 'auto_map' names is never run", " ".join(refusal.split()))
        self.assertFalse((self.folder / "ran").exists())

    def test_mistakes_are_named(self):
        for config, words in [
            ({"model_type": "qwen3moe"}, "did you mean 'qwen3_moe'"),
            ({"model_type": "llama", "architectures": ["LlamaDraft"]}, "has no LlamaDraft"),
            ({"model_type": "bert", "architectures": ["ViTModel"]}, "of another type"),
            ({"model_type": "bert", "hidden_size": "wide"}, "hidden_size"),
        ]:
            with self.assertRaisesRegex(NotBuiltError, words):
                describe(config)
