"""`diff` on two forms of one real job."""

import json

import optbench
import torch
from training import RecorderTest, network


class TwoForms(RecorderTest):
    def job(self, parts, weight=None, bf16=False, scale=1.0, late=None):
        """`late` names a fault that comes only at the last step."""
        model = network()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        scaler = torch.amp.GradScaler("cpu", scale, enabled=scale != 1)
        folder = self.folder / f"trace-{len(list(self.folder.iterdir()))}"
        doubled = []
        model[2].weight.register_hook(lambda grad: 2 * grad if doubled else grad)
        with optbench.record(optimizer, model, folder):
            for step in range(1, 7):
                optimizer.zero_grad()
                rows = torch.randn(24, 64, generator=torch.Generator().manual_seed(step))
                is_last = step == 6
                doubled += [True] * (is_last and late == "tensor")
                for part in rows.chunk(parts)[is_last and late == "lost part" :]:
                    with torch.autocast("cpu", enabled=bf16):
                        loss = (model(part).float() - 30 * part[:, :3]).square().mean()
                    scaler.scale(loss * (weight or 1 / parts)).backward()
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                scaler.step(optimizer)
                scaler.update()
        return folder

    def diff(self, first, second, status):
        return json.loads(self.optbench("diff", first, second, "--json", "-", status=status).stdout)

    def test_accumulation_and_a_loss_scale_are_equivalent_and_faults_are_not(self):
        for bf16 in (False, True):
            with self.subTest(bf16=bf16):
                plain = self.job(1, bf16=bf16)
                for honest in (self.job(3, bf16=bf16), self.job(2, bf16=bf16, scale=1000.0)):
                    self.assertEqual(self.diff(plain, honest, 0)["verdict"], "equivalent")
                summed = self.diff(plain, self.job(2, weight=1, bf16=bf16), 1)
                self.assertIn("the second's gradient is 2 times the first's", summed["finding"])
                tensor = self.diff(plain, self.job(3, bf16=bf16, late="tensor"), 1)
                self.assertEqual(tensor["tensors"], ["2.weight"])
                lost = self.diff(plain, self.job(3, bf16=bf16, late="lost part"), 1)
                self.assertIn("at step 6", lost["finding"])

    def test_a_factor_that_clipping_takes_out_of_every_bit_is_still_found(self):
        result = self.diff(self.job(1, weight=64), self.job(1, weight=256), 1)
        self.assertAlmostEqual(result["factor"], 4, 6)
