"""Each package's real Muon passes under its own name, and each planted fault is named."""

import functools
import itertools
import json

import muon_jobs as jobs

# isort: split
import muon as keller
import optbench
import torch
from emerging_optimizers import orthogonalized_optimizers as emerging
from muon import muon_update
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from watched_jobs import WatchTest

TORCH = jobs.beside_adamw(torch.optim.Muon)


class MuonTest(WatchTest):
    def muon_case(self, folder, status=0):
        """Of the optimizer that has the matrices."""
        cases = self.cases(folder, status=status)
        (case,) = (c for c in cases if len(cases) == 1 or "Muon" in json.dumps(c["tested"]))
        return case

    def passes_as(self, folder, variant):
        case = self.muon_case(folder)
        self.assertRegex("\n".join(case["checked"]), f"whole matrices of {variant}")
        gaps = [text for text in case.get("not_checked", ()) if "tensor updates" not in text]
        self.assertEqual([text for text in gaps if "Muon" in text], [])
        return case

    def cause(self, folder):
        checks = self.muon_case(folder, status=1)["checks"]
        return next(check for check in checks if check["name"] == "step")["cause"]


class RealMuons(MuonTest):
    def test_pytorchs(self):
        self.passes_as(self.watched(jobs.train, TORCH), r"PyTorch's.* \(Nesterov, 5 simple")
        other = jobs.beside_adamw(
            torch.optim.Muon, adjust_lr_fn="match_rms_adamw", nesterov=False, ns_steps=6
        )
        self.passes_as(self.watched(jobs.train, other), r"PyTorch's match_rms_adamw .*no Nest.* 6 ")

    def test_emerging_optimizers(self):
        plain = jobs.beside_adamw(emerging.Muon)
        self.passes_as(self.watched(jobs.train, plain), r"Megatron's .*no Nesterov, 5 quintic")
        other = jobs.beside_adamw(
            emerging.Muon,
            coefficient_type="polar_express",
            num_ns_steps=9,
            scale_mode="unit_rms_norm",
            nesterov=True,
            fp32_matmul_prec="highest",
            weight_decay_method="independent",
        )
        checked = self.muon_case(self.watched(jobs.train, other))["checked"]
        self.assertIn("9 polar_express iterations, scaled by sqrt(R/C)", "".join(checked))

    def test_keller_jordans_with_its_adam(self):
        make = jobs.with_own_adam(keller.SingleDeviceMuonWithAuxAdam)
        self.passes_as(self.watched(jobs.train, make), ".*Keller Jordan's")

    def test_keller_jordans_deals_its_matrices_to_two_ranks(self):
        model = nn.Sequential(*(nn.Linear(24, 24) for _ in range(4)))
        make = jobs.with_own_adam(keller.MuonWithAuxAdam)
        folder = self.watched(jobs.train, make, model, wrap=DistributedDataParallel, ranks=2)
        self.assertLessEqual({"gradients", "replicas"}, set(self.passes_as(folder, "")["checked"]))

    def test_a_pasted_copy_may_take_its_iterations_from_its_groups(self):
        class SingleDeviceMuon(torch.optim.Optimizer):
            def __init__(self, params, **settings):
                super().__init__(params, settings | {"momentum": 0.9, "ns_steps": 3})

            @torch.no_grad()
            def step(self):
                (group,) = self.param_groups
                for p in group["params"]:
                    momentum = self.state[p].setdefault("momentum_buffer", torch.zeros_like(p))
                    update = muon_update(p.grad, momentum, group["momentum"], group["ns_steps"])
                    p.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])

        self.passes_as(self.watched(jobs.train, jobs.beside_adamw(SingleDeviceMuon)), ".* 3 simple")

    def test_ones_own_may_be_described_with_its_way_of_cutting(self):
        class FlatMuon(torch.optim.Optimizer):
            def __init__(self, params, **settings):
                super().__init__(params, settings | {"momentum": 0.95})

            @torch.no_grad()
            def step(self):
                for p in self.param_groups[0]["params"]:
                    momentum = self.state[p].setdefault("momentum_buffer", torch.zeros_like(p))
                    update = muon_update(p.grad.flatten(1), momentum.flatten(1))
                    p.mul_(1 - 0.02 * 0.1).sub_(update.view_as(p), alpha=0.02)

        def trace(**description):
            optbench.describe(FlatMuon, optimizer="muon", **description)
            model = nn.Sequential(nn.Conv1d(12, 24, 3))
            return self.watched(jobs.train, jobs.beside_adamw(FlatMuon), model, shape=(12, 6))

        self.assertIn("flattened to one matrix", self.cause(trace()))
        self.muon_case(trace(matrices=lambda p: {"count": 1, "columns": p[0].numel()}))
        with self.assertRaisesRegex(ValueError, "scale_mode must be one of"):
            trace(settings={"scale_mode": "original"})

    def test_another_rule_by_the_name_of_muon_has_no_verdict(self):
        class Muon(torch.optim.Optimizer):
            def __init__(self, params, **settings):
                super().__init__(params, settings | {"momentum": 0.9})

            @torch.no_grad()
            def step(self):
                for param in self.param_groups[0]["params"]:
                    param.sub_(param.grad)

        adaptive = {"momentum": 0.9, "nesterov": True}
        for make in (jobs.beside_adamw(Muon), jobs.beside_adamw(emerging.AdaptiveMuon, **adaptive)):
            self.optbench("check", self.watched(jobs.train, make), status=3)


class PlantedFaults(MuonTest):
    def test_each_is_named(self):
        for words, plant in (jobs.FAULTS | jobs.FURTHER_FAULTS).items():
            with self.subTest(words):
                self.assertIn(words, self.cause(self.watched(jobs.train, TORCH, plant=plant)))

    def test_a_gross_fault_shows_in_the_sample_of_any_step(self):
        def job(factor):
            calls = itertools.count()

            def iterate(original, *arguments):
                return original(*arguments) * (factor if next(calls) == 3 * 4 + 1 else 1)

            plant = functools.partial(jobs.replace, "_zeropower_via_newtonschulz", iterate)
            return self.watched(jobs.train, TORCH, jobs.network(width=48), steps_run=6, plant=plant)

        gaps = "".join(self.muon_case(job(1))["not_checked"])
        self.assertIn("Muon's iteration in 9 of 18 tensor updates", gaps)
        for factor, words in ((-1, "added"), (0, "only the decay"), (3, "a row of the update")):
            self.assertIn(words, self.cause(job(factor)))

    def test_one_norm_clips_muons_gradients_and_adams(self):
        def clip(params):
            nn.utils.clip_grad_norm_(params, 0.01)

        def clip_each_apart(params):
            original = nn.utils.clip_grad._get_total_norm
            nn.utils.clip_grad._get_total_norm = lambda grads, *rest: original(grads[::2], *rest)
            clip(params)
            nn.utils.clip_grad._get_total_norm = original

        folder = self.watched(jobs.train, TORCH, clip=clip, wrap=DistributedDataParallel, ranks=2)
        self.assertEqual(len(self.passes(folder, "clipping")), 2)
        broken = self.muon_case(self.watched(jobs.train, TORCH, clip=clip_each_apart), status=1)
        self.assertIn("grad_norm", broken["reason"])

    def test_shards_are_put_together(self):
        def on_own_rows():
            original = jobs._muon._zeropower_via_newtonschulz

            def iterate(matrix, *settings):
                own = original(matrix.to_local().clone(), *settings)
                return type(matrix).from_local(own, matrix.device_mesh, matrix.placements)

            jobs._muon._zeropower_via_newtonschulz = iterate

        self.passes_as(self.watched(jobs.train, TORCH, wrap=fully_shard, ranks=2), "PyTorch's")
        folder = self.watched(jobs.train, TORCH, wrap=fully_shard, plant=on_own_rows, ranks=2)
        self.assertIn("each of 2 blocks of rows", self.cause(folder))

    def test_pytorch_normalises_a_bf16_momentum_in_place_without_nesterov(self):
        self.muon_case(self.watched(jobs.train, TORCH, jobs.network(torch.bfloat16)))
        make = jobs.beside_adamw(torch.optim.Muon, nesterov=False)
        folder = self.watched(jobs.train, make, jobs.network(torch.bfloat16))
        self.assertIn("divides the momentum itself by its norm", self.cause(folder))


class WhatCannotBeTold(MuonTest):
    def test_one_step_hides_nesterov(self):
        case = self.muon_case(self.watched(jobs.train, TORCH, steps_run=1))
        self.assertIn("Muon's Nesterov momentum", "".join(case["not_checked"]))

    def test_16_bit_weights_hide_the_decay_but_not_the_iteration(self):
        model = jobs.network(torch.bfloat16)
        case = self.muon_case(self.watched(jobs.train, TORCH, model))
        self.assertIn("weight decay", "".join(case["not_checked"]))
        plant = jobs.FAULTS[words := "runs 4 iterations, not 5"]
        self.assertIn(words, self.cause(self.watched(jobs.train, TORCH, model, plant=plant)))

    def test_a_momentum_that_underflows_in_fp16_has_no_verdict(self):
        def with_tiny_gradients(model):
            for param in model.parameters():
                param.register_hook(lambda grad: grad / 256)
            return model

        def make(model):
            return [torch.optim.Muon(model.parameters(), lr=0.02)]

        model = nn.Sequential(nn.Linear(32, 32, bias=False)).half()
        folder = self.watched(jobs.train, make, model, wrap=with_tiny_gradients)
        self.assertIn("underflows in fp16", self.muon_case(folder, status=3)["reason"])

    def test_an_update_that_rounds_away_is_lost_and_has_no_other_verdict(self):
        make = jobs.beside_adamw(torch.optim.Muon, lr=1e-5)
        folder = self.watched(jobs.train, make, jobs.network(torch.bfloat16))
        self.assertIn("of the update is lost", self.muon_case(folder, status=1)["reason"])
        self.optbench("check", folder, "--allow", "lost-updates", status=3)

    def test_a_budget_that_holds_no_matrix_gives_no_verdict(self):
        def recorded(budget):
            folder = self.folder / str(budget)

            def make(model):
                muon = torch.optim.Muon(jobs.split(model)[0])
                optbench.record(muon, folder, max_elements=2048, matrix_elements=budget)
                return [muon]

            model = jobs.network(width=48)
            for vector in jobs.split(model)[1]:
                vector.requires_grad_(False)
            jobs.train(make, model)
            return folder

        self.assertIn("no step has all of one", self.muon_case(recorded(0), status=3)["reason"])
        gaps = "".join(self.muon_case(recorded(48 * 48))["not_checked"])
        self.assertIn("Muon at the shapes 144x48, 48x144", gaps)
        self.passes_as(recorded(7 * 48 * 48), "PyTorch's")
