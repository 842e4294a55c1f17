"""`advise` on checkpoints that PyTorch wrote."""

import sys

import torch
from test_advise import AdviceTest
from torch import nn


def trained(beta2, named=True, dtype=torch.float32):
    """A model whose embedding has rows that seldom get a gradient, with its optimizer."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(48, 32), nn.LayerNorm(32), nn.Linear(32, 16)).to(dtype)
    parameters = model.named_parameters() if named else model.parameters()
    optimizer = torch.optim.AdamW(parameters, lr=2e-4, betas=(0.9, beta2))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 100)
    for _ in range(100):
        tokens = (48 * torch.rand(8) ** 4).long()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens), tokens % 16).backward()
        optimizer.step()
        schedule.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


class FromACheckpoint(AdviceTest):
    def advice_on(self, saved, *flags):
        torch.save(saved, self.folder / "saved.pt")
        return self.advice("saved.pt", "--subject-python", sys.executable, *flags)

    def test_it_takes_the_betas_and_the_peak_of_an_lr_that_has_decayed_to_zero(self):
        for beta2, named, status in ((0.95, True, "safe"), (0.999, False, "unsafe")):
            advice = self.advice_on(trained(beta2, named))
            self.assertIn("peak lr 0.0002; 2,128 fp32 weights", self.text)
            self.assertEqual({family["gradients"] for family in advice["families"]}, {"moments"})
            self.assertEqual(self.candidate(advice, "--moment-dtype bf16")["status"], status)
            self.assertNotIn("#", advice["recommendation"]["flags"])

    def test_a_job_in_plain_bf16_is_told_to_spend_more(self):
        advice = self.advice_on(trained(0.95, named=False, dtype=torch.bfloat16))
        self.assertIn("--main-params-dtype remainder", advice["recommendation"]["flags"])
        self.assertLess(advice["memory"]["saved_bytes"], 0)
        self.assertIn("updates are lost", " ".join(advice["notes"]))

    def test_weights_alone_give_the_model(self):
        advice = self.advice_on(trained(0.95)["model"], "--adam-beta2", "0.95")
        self.assertEqual({family["gradients"] for family in advice["families"]}, {"synthetic"})
        self.assertEqual(sum(family["elements"] for family in advice["families"]), 2128)
        self.assertIn("no optimizer state", " ".join(advice["notes"]))
