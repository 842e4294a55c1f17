"""More of what DeepSpeed saves: its other wrappers, Muon, three ranks, and under a Trainer."""

import functools

import test_saved_by_deepspeed as zero

# isort: split
import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.sequence_parallel import parallel_state_sp
from deepspeed_jobs import OFFLOAD, Job, join_ranks
from deepspeed_trainer_jobs import hugging_face_trainer
from test_muon_deepspeed import WHOLE_SUMS, engine_job
from watched_jobs import run_forked


def trainer_job(stage, folder):
    trainer = hugging_face_trainer(stage, str(folder))
    trainer.train()
    live = zero.engine_state(trainer.model_wrapped)
    if dist.get_rank() == 0:
        torch.save(live, folder / "live")


def muon_momenta(engine):
    """The whole matrices that rank 0 touches, in the order in which it keeps them."""
    optimizer = engine.optimizer
    (number,) = (n for n, group in enumerate(optimizer.param_groups) if group["use_muon"])
    params = optimizer.params_in_partition[number]
    flat = optimizer.state[optimizer.param_groups[number]["params"][0]]["momentum_buffer"]
    parts = flat[: sum(p.numel() for p in params)].split([p.numel() for p in params])
    return {
        engine.param_names[p]: part.view(p.shape) for p, part in zip(params, parts, strict=True)
    }


class BySequence(Job):
    def engine(self):
        join_ranks()
        deepspeed.init_distributed("gloo")
        parallel_state_sp.initialize_sequence_parallel(2)
        model, config = self.model(), self.configuration()
        return deepspeed.initialize(
            model=model, model_parameters=self.groups(model), config=config, mpu=parallel_state_sp
        )[0]


class Options(zero.DeepSpeedTest):
    def test_each_way_of_partitioning(self):
        for job, ranks in (
            (Job(1), 3),
            (Job(3), 3),
            (Job(1, "bf16, fp32 sums"), 2),
            (Job(3, "fp16", overflows=(2,)), 2),
            (Job(2, "bf16", zero={"parameter_alignment": True}), 2),
            (Job(2), 1),
            (BySequence(1), 2),
            (BySequence(3), 2),
        ):
            with self.subTest(job=job, ranks=ranks):
                self.judged("check", self.reads_as_live(job, ranks)[0])

    def test_without_zero(self):
        for precision in ("fp32", "bf16", "fp16"):
            with self.subTest(precision):
                place, _ = self.saved(Job(0, precision), gather=lambda _engine: None)
                self.assertEqual(self.read_whole(place).rules(), ["adam", "adam"])
                # The optimizer is given the frozen bias too, which ZeRO would have left out.
                self.judged("check", place, "--allow", "untrained")

    def test_round_robin_is_read_right_and_its_universal_form_is_not_the_same(self):
        """DeepSpeed's converter, like its functions that gather state, ignores the reordering."""
        plain, live = self.saved(Job(2))
        place, _ = self.saved(Job(2, zero={"round_robin_gradients": True}))
        torch.testing.assert_close(self.read_whole(place).state(), live, rtol=1e-3, atol=1e-7)
        self.judged("check", place)
        self.judged("diff", plain, self.universal(plain))
        self.judged("diff", place, self.universal(place), status=1)
        self.assertIn(
            "not its master's cast", self.judged("check", self.universal(place), status=1)
        )

    def test_two_ranks_resharded_to_three_are_the_same(self):
        place, _ = self.saved(Job(1, "bf16"))
        source = self.universal(place)
        job = Job(2, "bf16", config={"checkpoint": {"load_universal": True}})

        def reshard():
            (engine := job.engine()).load_checkpoint(source)
            engine.save_checkpoint(self.folder / "three")

        run_forked(reshard, ranks=3)
        self.judged("diff", place, self.folder / "three")

    def test_muon(self):
        place, live = self.saved(engine_job(1, clipping=0), gather=muon_momenta)
        state = self.read_whole(place).state()
        torch.testing.assert_close({name: state[name]["momentum_buffer"] for name in live}, live)
        self.judged("check", place)
        for job in (engine_job(2, zero=OFFLOAD), engine_job(3, zero=WHOLE_SUMS)):
            other, _ = self.saved(job.but(clipping=0), gather=lambda _engine: None)
            reading = self.read_whole(other)
            self.assertEqual(sorted(reading.rules()), ["adam", "muon"])
            for name in live:
                momentum = reading.state()[name]["momentum_buffer"]
                self.assertLess((momentum - live[name]).norm(), 0.05 * live[name].norm())
            self.judged("check", other)

    def test_under_a_trainer(self):
        for stage in (2, 3):
            with self.subTest(stage=stage):
                run_forked(
                    functools.partial(trainer_job, stage, out := self.folder / str(stage)), ranks=2
                )
                state, live = self.read_whole(out).state(), torch.load(out / "live")
                for name, own in live.items():
                    torch.testing.assert_close(
                        {k: state[name][k] for k in own}, own, rtol=0, atol=0
                    )
                place, name = out / "checkpoint-6", "lm_head.weight"
                self.passes_whole_and_fails_spoilt(place, name, live[name])
                self.fails_without(place, "*optim_states.pt", "rank 1 left no file")
