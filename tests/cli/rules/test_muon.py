"""Each package's real Muon passes under its own name, and each planted fault is named."""

import json

import muon_jobs as jobs

# isort: split
import muon as keller
import optbench
import torch
from emerging_optimizers import orthogonalized_optimizers as emerging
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
        self.assertEqual([text for text in case.get("not_checked", ()) if "Muon" in text], [])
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
        case = self.muon_case(self.watched(jobs.train, TORCH, steps=1))
        self.assertIn("Muon's Nesterov momentum", "".join(case["not_checked"]))

    def test_16_bit_weights_hide_the_decay_but_not_the_iteration(self):
        model = jobs.network(torch.bfloat16)
        case = self.muon_case(self.watched(jobs.train, TORCH, model))
        self.assertIn("weight decay", "".join(case["not_checked"]))
        plant = jobs.FAULTS[words := "runs 4 iterations, not 5"]
        self.assertIn(words, self.cause(self.watched(jobs.train, TORCH, model, plant=plant)))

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
