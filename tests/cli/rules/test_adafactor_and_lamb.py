"""Adafactor and LAMB, recorded and driven: the real packages, and mistakes beside their twins."""

import importlib.util
import sys
import types
import unittest
from functools import partial

import optbench
import torch
import torch_optimizer
import transformers
from optbench.rules.lamb import BitsandbytesLambAdapter
from optbench.specs import RULES
from tensor_rule_jobs import WrittenAdafactor, WrittenLamb, job
from test_subjects import PYTHON
from transformers.optimization import Adafactor
from watched_jobs import WatchTest, run_forked

WHOLE_AND_SAMPLED = (None, 2048)


def timms_lamb():
    """Loads only its own module, since timm's packages import torchvision."""
    (folder,) = importlib.util.find_spec("timm").submodule_search_locations
    for name, path in {"timm": folder, "timm.optim": f"{folder}/optim"}.items():
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [path]
    return importlib.import_module("timm.optim.lamb").Lamb


class TensorRuleTest(WatchTest):
    def recorded(self, make, ranks=1, **options):
        folder = self.folder / f"trace-{len(list(self.folder.iterdir()))}"
        run_forked(partial(job, make, folder, **options), ranks=ranks)
        return folder

    def is_judged_whole(self, folder, variant):
        case = self.checked(folder)
        self.assertEqual(case["checks"]["step"]["status"], "pass")
        self.assertIn(variant, case["checked"])
        self.assertEqual([text for text in case.get("not_checked", ()) if "update" in text], [])

    def pass_whole_and_sampled(self, makers):
        for variant, make, dtype in makers:
            for limit in WHOLE_AND_SAMPLED:
                with self.subTest(make=make, dtype=dtype, limit=limit):
                    self.is_judged_whole(self.recorded(make, limit=limit, dtype=dtype), variant)

    def are_named(self, kind, variant, mistakes, **options):
        self.is_judged_whole(self.recorded(kind, **options), variant)
        for mistake, words in mistakes.items():
            with self.subTest(mistake, **options):
                folder = self.recorded(partial(kind, mistake=mistake), **options)
                self.assertIn(words, self.failure(folder)["cause"])


class AdafactorJobs(TensorRuleTest):
    def test_pytorchs_passes(self):
        make, name = torch.optim.Adafactor, "PyTorch's Adafactor"
        self.pass_whole_and_sampled(
            [
                (name, partial(make, lr=0.9, weight_decay=0.1, maximize=True), torch.float32),
                (name, partial(make, foreach=True, d=1.5, beta2_decay=-0.5), torch.float32),
                (name, partial(make, lr=0.5), torch.bfloat16),
            ]
        )

    def test_transformers_passes_with_each_option(self):
        given = {"relative_step": False, "lr": 0.01, "weight_decay": 0.1}
        options = {
            "a relative step times the weight's RMS": {"weight_decay": 0.1},
            "a relative step that warms up": {"warmup_init": True, "scale_parameter": False},
            "a given lr times the weight's RMS and momentum": given | {"beta1": 0.9},
        }
        makers = [
            (f"transformers' Adafactor with {words}", partial(Adafactor, **chosen), torch.float32)
            for words, chosen in options.items()
        ]
        narrow = partial(Adafactor, **given, scale_parameter=False, clip_threshold=0.5)
        self.pass_whole_and_sampled(
            [*makers, ("transformers' Adafactor with a given lr", narrow, torch.bfloat16)]
        )

    def test_a_trainers_passes_under_watch(self):
        def fine_tune():
            config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=600)
            tokens = torch.randint(600, (8, 8))
            arguments = transformers.TrainingArguments(
                self.folder / "out",
                optim="adafactor",
                learning_rate=1e-2,
                weight_decay=0.1,
                max_steps=3,
                use_cpu=True,
                save_strategy="no",
                disable_tqdm=True,
            )
            rows = [{"input_ids": row, "labels": row} for row in tokens]
            model = transformers.GPT2LMHeadModel(config)
            transformers.Trainer(model, arguments, train_dataset=rows).train()

        self.passes(self.watched(fine_tune), "update", "transformers' Adafactor with a given lr")

    def test_each_mistake_is_named(self):
        mistakes = {
            "no clipping": "the update is not clipped by its RMS",
            "no relative step": "the relative step is lost",
            "no scale": "not scaled by the weight's RMS",
            "no decay": "weight decay is not applied",
            "decay by alpha": "the decay is scaled by the step size",
            "swap": "rows and columns are swapped",
        }
        for limit in WHOLE_AND_SAMPLED:
            self.are_named(WrittenAdafactor, "PyTorch's Adafactor", mistakes, limit=limit)

    def test_mistakes_outside_the_sample_are_found(self):
        mistakes = {
            "one stale weight": "elements 1024 to 1279",
            "one wrong row": "row_var does not follow the gradient in the line that begins at "
            "element 1080",
        }
        self.are_named(WrittenAdafactor, "PyTorch's Adafactor", mistakes, limit=2048, steps=1)

    def test_sums_over_a_shard_are_named(self):
        mistakes = {
            "shard's norms": "the RMS of the weight and of the update are taken over this rank's",
            "shard's factors": "the sums over rows or columns are taken over this rank's shard",
            "shard's sums": "every sum is taken over this rank's shard",
        }
        self.are_named(WrittenAdafactor, "PyTorch's Adafactor", mistakes, ranks=2, limit=2048)

    def test_an_update_that_destroys_the_gradient_is_not_checked_on_a_sample(self):
        class Destroying(WrittenAdafactor):
            def step(self):
                super().step()
                for param in self.param_groups[0]["params"]:
                    param.grad.zero_()

        case = self.checked(self.recorded(Destroying, limit=2048))
        self.assertIn("some updates of 0.weight", " ".join(case["not_checked"]))


class LambJobs(TensorRuleTest):
    def test_torch_optimizers_passes(self):
        make = partial(torch_optimizer.Lamb, lr=0.01)
        name = "DeepSpeed's and torch-optimizer's LAMB"
        self.pass_whole_and_sampled(
            [
                (name, partial(make, weight_decay=0.5, debias=True, clamp_value=2), torch.float32),
                (name, partial(make, adam=True), torch.float32),
                (name, partial(make, lr=0.3), torch.bfloat16),
            ]
        )

    @unittest.skipUnless(importlib.util.find_spec("bitsandbytes"), "needs bitsandbytes")
    def test_bitsandbytes_passes_with_32_bits_and_is_refused_with_8(self):
        from bitsandbytes.optim import LAMB, LAMB8bit

        make = partial(LAMB, lr=0.01, weight_decay=0.5)
        self.pass_whole_and_sampled([("bitsandbytes' LAMB", make, torch.float32)])
        with self.assertRaisesRegex(optbench.UnknownOptimizerError, "8-bit"):
            BitsandbytesLambAdapter(LAMB8bit([torch.nn.Parameter(torch.ones(2))]), RULES["lamb"])

    @unittest.skipUnless(importlib.util.find_spec("timm"), "needs timm")
    def test_timms_passes_with_its_own_clipping(self):
        Lamb = timms_lamb()  # noqa: N806
        name = "Apex's and timm's LAMB"
        others = {"grad_averaging": False, "trust_clip": True, "always_adapt": True}
        clipping = partial(Lamb, lr=0.01, max_grad_norm=0.5)
        self.pass_whole_and_sampled(
            [
                (name, clipping, torch.float32),
                (name, partial(clipping, weight_decay=0), torch.float32),
                (name, partial(clipping, weight_decay=0, **others), torch.float32),
            ]
        )
        self.is_judged_whole(self.recorded(partial(Lamb, max_grad_norm=100), ranks=2), name)
        case = self.checked(self.recorded(partial(Lamb, max_grad_norm=1e-3), ranks=2), status=3)
        self.assertIn("it clips by a norm over several ranks", " ".join(case["not_checked"]))

    def test_each_mistake_is_named(self):
        mistakes = {
            "no ratio": "the trust ratio is not applied",
            "inverse": "the trust ratio is upside down",
            "norm without decay": "the update's norm leaves out the decay",
            "no decay": "weight decay is not applied",
        }
        name = "Apex's and timm's LAMB"
        self.are_named(WrittenLamb, name, mistakes | {"beta2": "beta2 is 0.95, not 0.99"})
        self.are_named(WrittenLamb, name, mistakes, limit=2048)
        stale = {"one stale weight": "elements 1024 to 1279"}
        self.are_named(WrittenLamb, name, stale, limit=2048, steps=1)

    def test_norms_over_a_shard_are_named(self):
        mistakes = {"shard's norms": "the trust ratio's norms are taken over this rank's shard"}
        self.are_named(WrittenLamb, "Apex's and timm's LAMB", mistakes, ranks=2, limit=2048)


FACTORY = """
import torch_optimizer

def lamb(groups, lr, betas, eps, weight_decay):
    return torch_optimizer.Lamb(groups, lr, betas, eps, weight_decay, debias=True)
"""


class Driven(TensorRuleTest):
    def passes_on_awkward_gradients(self, subject, flags):
        grads = "gaussian,wide,sparse,nonfinite,huge"
        common = ("--model", "40x30+7+2x3x5", "--steps", "4", "--grads", grads, "--clip-grad", "0")
        common += ("--checks", "step,resume")
        cases = self.report("--subject", subject, *PYTHON, *common, *flags.split())["cases"]
        self.assertEqual({case["status"] for case in cases}, {"pass"})

    def test_adafactor(self):
        self.passes_on_awkward_gradients("torch,torch-foreach", "--optimizer adafactor --lr 0.01")
        self.passes_on_awkward_gradients(
            "transformers",
            "--optimizer adafactor --adafactor-form transformers --adafactor-eps1 1e-30 "
            "--adafactor-relative-step false --adafactor-beta1 0,0.9 --lr 0.01",
        )

    def test_lamb(self):
        (self.folder / "mine.py").write_text(FACTORY)
        self.passes_on_awkward_gradients(
            "mine.py:lamb",
            "--optimizer lamb --lamb-form deepspeed --lamb-always-adapt true --lr 0.01 "
            "--lamb-max-grad-norm 0 --lamb-max-weight-norm 10",
        )
