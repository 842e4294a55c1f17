"""How `watch` finds a job's optimizers, and that it leaves the job as it was."""

import gc
import io
import json
import multiprocessing
import resource
import sys
import warnings
import weakref

import torch
from optbench.trace_file import SavedStep
from torch import nn
from torch.optim import SGD, AdamW
from torch.utils._python_dispatch import TorchDispatchMode
from training import loss_of, network, scaled_run, train
from watched_jobs import WatchTest, run_forked


def plain(steps=3, make_optimizer=AdamW):
    model = network()
    train(model, make_optimizer(model.parameters()), steps)


def never_cleared():
    model = nn.Linear(64, 2)
    model.zero_grad = lambda: None
    train(model, AdamW(model.parameters()))


class Finding(WatchTest):
    def test_names_come_from_the_modules_that_hold_the_tensors(self):
        def job():
            first, second, loose = network(), nn.Linear(3, 3), nn.Parameter(torch.ones(()))
            optimizer = AdamW([*first.parameters(), *second.parameters(), loose])
            (second(first(torch.randn(2, 64))) * loose).sum().backward()
            optimizer.step()

        names = SavedStep(self.watched(job) / "step-000001.safetensors").value("tensors", {})
        self.assertEqual(
            list(names)[3:], ["Sequential.2.bias", "Linear.weight", "Linear.bias", "unnamed.6"]
        )

    def test_one_broken_run_fails_wherever_it_is_among_others(self):
        def side_by_side(*jobs):
            processes = [multiprocessing.get_context("fork").Process(target=job) for job in jobs]
            for act in ("start", "join"):
                for process in processes:
                    getattr(process, act)()

        for run in (lambda *jobs: [job() for job in jobs], side_by_side):
            self.assertEqual(len(self.passes(self.watched(run, plain, plain))), 2)
            cases = self.cases(self.watched(run, never_cleared, plain), status=1)
            self.assertEqual(sorted(case["status"] for case in cases), ["fail", "pass"])

    def test_twins_and_a_change_of_rule_pass_and_a_rebuilt_optimizer_fails(self):
        def twins():
            models = [network(), network()]
            optimizers = []
            for turn in range(6):
                if turn < 2:
                    optimizers.append(AdamW(models[turn].parameters()))
                train(models[turn % 2], optimizers[turn % 2], 1)

        def phases(second):
            model = network()
            for kind in (AdamW, second):
                train(model, kind(model.parameters(), lr=0.01))

        self.passes(self.watched(twins))
        self.assertEqual(len(self.passes(self.watched(phases, SGD))), 2)
        self.fails(self.watched(phases, AdamW), "resume", "is fresh")

    def test_an_unknown_optimizer_is_no_verdict_unless_it_only_wraps_one(self):
        class Wrapper(torch.optim.Optimizer):
            def __init__(self, params):
                self.inner = AdamW(params)
                super().__init__(self.inner.param_groups, {})
                self.__dict__.update(self.inner.__dict__)

            def step(self):
                self.inner.step()

        self.passes(self.watched(plain, 3, Wrapper))
        with warnings.catch_warnings(action="ignore"):
            trace = self.watched(lambda: (plain(), plain(3, torch.optim.Rprop)))
        self.assertIn("does not know the optimizer Rprop", self.cases(trace, status=3)[1]["reason"])

    def test_a_job_that_freezes_the_garbage_collector_is_still_found(self):
        def job():
            model = network()
            optimizer = AdamW(model[2].parameters())
            gc.freeze()
            train(model, optimizer)

        self.fails(self.watched(job), "movement", "0.bias gets gradients")

    def test_the_command_itself_on_a_script(self):
        script = """if True:
            import torch
            model = torch.nn.Linear(8, 8)
            optimizer = torch.optim.AdamW(model.parameters())
            model(torch.randn(8)).sum().backward()
            optimizer.step()
        """
        done = self.optbench("watch", "--", sys.executable, "-c", script)
        self.assertIn("gradients", done.stdout.partition("Checked: ")[2].partition("Not")[0])


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, _types, arguments=(), options=None):
        self.seen.append(str(operation))
        return operation(*arguments, **options or {})


class Harmlessness(WatchTest):
    def results(self, job, **options):
        """What the job gives when it is not watched, and when it is; and the trace."""
        paths, trace = [self.folder / "plain.json", self.folder / "watched.json"], self.folder / "t"
        for path, folder in zip(paths, (None, trace), strict=True):
            run_forked(lambda path=path: path.write_text(json.dumps(job())), folder, **options)
        return *(json.loads(path.read_text()) for path in paths), trace

    def test_the_same_bits_under_a_scaler_and_no_warning_when_it_saves(self):
        def job():
            warnings.simplefilter("error")
            model = network().append(nn.Dropout())
            optimizer = AdamW(model.parameters())

            def clip(params, limit):
                torch.save(model, io.BytesIO())
                torch.nn.utils.clip_grad_norm_(params, limit)

            scaled_run(model, optimizer, torch.amp.GradScaler("cpu"), clip)
            return [param.tolist() for param in model.parameters()], torch.rand(()).item()

        alone, watched, trace = self.results(job)
        self.assertEqual(alone, watched)
        self.passes(trace, "clipping")

    def test_a_compiled_model_and_step_are_compiled_as_they_were(self):
        def job():
            graphs = []

            def backend(graph, _inputs):
                graphs.append(len(graph.graph.nodes))
                return graph

            model = torch.compile(network(), backend="aot_eager", fullgraph=True)
            optimizer = AdamW(model.parameters(), lr=torch.tensor(0.01))

            @torch.compile(backend=backend)
            def step(loss):
                (2 * loss).backward()
                optimizer.step()

            for _ in range(6):
                optimizer.zero_grad()
                step(loss_of(model))
            return graphs, [param.tolist() for param in model.parameters()]

        alone, watched, trace = self.results(job, steps="1-2,5")
        self.assertEqual(alone, watched)
        self.passes(trace)

    def test_a_step_that_is_not_recorded_runs_no_operation_of_the_recorders(self):
        def job():
            model = network()
            optimizer = AdamW(model.parameters())
            clip = lambda _: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # noqa: E731
            train(model, optimizer, 2, clip)
            with Operations() as operations:
                train(model, optimizer, 2, clip)
            return operations.seen

        alone, watched, _ = self.results(job, steps="1-2")
        self.assertEqual(alone, watched)

    def test_tensors_can_be_swapped_and_a_dropped_model_is_freed(self):
        def job():
            model, scaler = network(), torch.amp.GradScaler("cpu")
            scaled_run(model, AdamW(model.parameters()), scaler)
            torch.utils.swap_tensors(model[0].bias, nn.Parameter(torch.zeros(80)))
            reference, model = weakref.ref(model), network()
            AdamW(model.parameters())
            return reference() is None

        self.assertEqual(self.results(job)[:2], (True, True))

    def test_it_keeps_nothing_of_a_step_for_the_garbage_collector_to_free(self):
        def job():
            gc.disable()
            model = network()
            optimizer = AdamW(model.parameters())
            loss = loss_of(model)
            loss.backward()
            optimizer.step()
            references = [weakref.ref(loss), weakref.ref(model[0].weight.grad)]
            del loss
            optimizer.zero_grad()
            return [reference() is None for reference in references]

        self.assertEqual(self.results(job)[:2], ([True, True], [True, True]))

    def test_a_disk_that_fills_up_leaves_no_verdict_and_the_job_goes_on(self):
        def job():
            def fill(step):
                # No file may grow any more, and the log's first line is within the limit.
                if step == 2:
                    resource.setrlimit(resource.RLIMIT_FSIZE, (520, resource.RLIM_INFINITY))

            model = network()
            with warnings.catch_warnings(action="ignore"):
                train(model, AdamW(model.parameters()), 6, after=fill)

        self.assertIn("the recorder failed", self.checked(self.watched(job), status=3)["reason"])
