"""`optbench watch` as a command: its job's streams and signals, its verdict, and several nodes."""

import contextlib
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import optbench
from harness import PROGRAM, ROOT, CommandTest

SIGNALS = [signal.Signals[f"SIG{name}"] for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2")]
# It prints each signal that it gets, until SIGUSR2.
LISTENER = f"""
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, {[*map(int, SIGNALS)]})
record()
print("ready", flush=True)
while (got := signal.sigwait({[*map(int, SIGNALS)]})) != signal.SIGUSR2:
    print(got.name, flush=True)
"""


def python(code, *flags):
    lead = (
        f"import sys; sys.path.append({str(Path(__file__).parent)!r})\nfrom logged_job import *\n"
    )
    return ["--", sys.executable, "-B", *flags, "-c", lead + code]


def one_line(text):
    return " ".join(text.split())


def default_signals():
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)


class WatchTest(CommandTest):
    def watch(self, code, *flags, status=0):
        return self.optbench("watch", "--trace", "t", *flags, *python(code), status=status)

    def report(self, code, status=0):
        return json.loads(self.watch(code, "--json", "-", status=status).stdout)

    def start(self, code, *flags, **options):
        process = subprocess.Popen(
            [PROGRAM, "watch", "--trace", "t", *flags, *python(code)],
            cwd=self.folder,
            text=True,
            start_new_session=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "preexec_fn": default_signals}
            | options,
        )
        self.addCleanup(self.end, process)
        return process

    def end(self, process):
        with contextlib.suppress(ProcessLookupError):
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
        with process:
            pass

    def outcome(self, process, status):
        output, errors = process.communicate(timeout=120)
        self.assertEqual(process.returncode, status, f"{output}{errors}")
        return one_line(f"{output}{errors}")


class Verdicts(WatchTest):
    def test_it_exits_as_check_would(self):
        self.assertIn("PASS", self.watch("record()").stdout)
        self.assertTrue((self.folder / "results/latest.json").exists())
        shutil.rmtree(self.folder / "t")
        self.assertIn("inside the", self.watch("record(rule=eps_in_root)", status=1).stdout)

    def test_a_command_that_fails_is_no_verdict_unless_a_check_fails(self):
        for code, status, words in [
            ("record(); sys.exit(7)", 3, "the command exited with status 7"),
            ("record(); os.kill(os.getpid(), 9)", 3, "the command was ended by SIGKILL"),
            ("record(rule=eps_in_root); sys.exit(7)", 1, "the command exited with status 7"),
        ]:
            report = self.report(code, status)
            self.assertEqual((report["exit_status"], report["incomplete"]), (status, words))
            shutil.rmtree(self.folder / "t")

    def test_a_command_that_steps_nothing_never_gets_the_old_verdict(self):
        self.watch("record()")
        self.assertIn("overwrites PYTHONPATH", one_line(self.watch("", status=3).stdout))

    def test_a_command_that_fails_before_a_step_is_not_blamed_on_its_environment(self):
        words = "the command exited with status 7; no optimizer was seen to step"
        self.assertEqual(self.report("sys.exit(7)", 3)["incomplete"], words)

    def test_bad_usage_is_refused_before_the_job_starts(self):
        for flags in ("--steps 3-1", "--allow all", "--variant x", "--json .", "--baseline none"):
            self.watch("open('ran', 'w')", *flags.split(), status=2)
        self.optbench("watch", "--trace", "/dev/null/t", *python("open('ran', 'w')"), status=2)
        self.assertFalse((self.folder / "ran").exists())
        for words in (["touch", "ran"], ["--"], []):
            self.assertIn("after --", self.optbench("watch", *words, status=2).stderr)
        self.assertIn("cannot start", self.optbench("watch", "--", "./none", status=2).stderr)

    def test_each_job_with_no_trace_gets_a_folder_of_its_own(self):
        outputs = [self.optbench("watch", *python("record()")).stdout for _ in range(2)]
        folders = sorted(self.folder.glob("optbench-traces/*"))
        for output, folder in zip(outputs, folders, strict=True):
            self.assertIn(f"optbench-traces/{folder.name}\n", output)
        checked = self.optbench("check", "optbench-traces", "--json", "-")
        self.assertEqual(json.loads(checked.stdout)["summary"]["pass"], 2)

    def test_every_optimizer_counts_even_one_that_left_only_a_log(self):
        error = "[{'event': 'error', 'text': 'Novel is unknown'}]"
        code = f"record(); write_log(Path(WATCH['folder'], 'optimizer-2'), {error})"
        cases = self.report(code, 3)["cases"]
        self.assertEqual([case["status"] for case in cases], ["pass", "skip"])
        self.assertIn("Novel is unknown", cases[1]["reason"])
        self.optbench("check", "t", status=3)
        self.optbench("check", ".", status=3)

    def test_a_folder_that_only_an_older_watch_wrote_is_left_out(self):
        self.watch("record('optimizer-2', eps_in_root)", status=1)
        for done in (self.watch("record()"), self.optbench("check", "t")):
            self.assertIn("t/optimizer-2 (the newest watch recorded nothing", one_line(done.stdout))

    def test_only_a_last_step_may_lack_a_rank(self):
        self.watch("record(rank=0); record(rank=1)")
        (self.folder / "t/step-000003.rank-1.safetensors").unlink()
        self.assertIn("step 3 has no file of rank 1", one_line(self.optbench("check", "t").stdout))
        (self.folder / "t/step-000002.rank-1.safetensors").unlink()
        self.optbench("check", "t", status=3)


class Runs(WatchTest):
    """The sample has a launch and its restart. Here it follows itself, which makes two runs."""

    def folder_of(self, *watches):
        sample = ROOT / "tests/data/traces/recorder-restart"
        trace = self.folder / "t"
        shutil.rmtree(trace, ignore_errors=True)
        trace.mkdir()
        for run in range(2):
            for path in sample.glob("st*"):
                kind, number, rest = path.name.partition("-")[0], *self.number_in(path.name)
                shutil.copy(path, trace / f"{kind}-{number + 10 * run:06}{rest}")
            for launch, path in enumerate(sorted(sample.glob("log*")), 2 * run):
                lines = [json.loads(line) for line in path.read_text().splitlines()]
                lines[0] |= {"watch": watches[launch]} if watches[launch] else {}
                for line in lines:
                    line |= {k: line[k] + 10 * run for k in ("step", "first_step") if k in line}
                text = "".join(json.dumps(line) + "\n" for line in lines)
                (trace / f"log-{launch + 1:03}.jsonl").write_text(text)
        return trace

    @staticmethod
    def number_in(name):
        rest = name.partition("-")[2]
        return int(rest[:6]), rest[6:]

    def test_every_run_of_the_newest_watch_is_judged_with_its_earlier_launches(self):
        for watches, spans in [
            ((5, 5, 5, 5), [(1, 6), (11, 16)]),
            ((4, 5, 5, 5), [(1, 6), (11, 16)]),
            ((3, 3, 4, 5), [(11, 16)]),
            ((5, 5, None, None), [(1, 6), (11, 16)]),
            ((None,) * 4, [(11, 16)]),
        ]:
            result = optbench.check(self.folder_of(*watches))
            configs = [case["config"] for case in result.report["cases"]]
            self.assertEqual([(c["first_step"], c["last_step"]) for c in configs], spans, watches)
            self.assertEqual("1 earlier run" in str(result.not_checked), len(spans) == 1)
            self.assertIn("1 restart", result.checked)

    def test_a_launch_with_only_a_log_is_no_part_of_an_older_watchs_run(self):
        head = {"format": "optbench-log", "version": 1, "first_step": 20, "watch": 6}
        (self.folder_of(5, 5, 5, 5) / "log-005.jsonl").write_text(json.dumps(head) + "\n")
        self.assertEqual(optbench.check(self.folder / "t").status, "NO VERDICT")

    def test_a_watch_is_the_newest_even_if_an_earlier_ones_clock_was_ahead(self):
        self.folder_of(*[2**52] * 4)
        self.watch("record('optimizer-2', eps_in_root)", status=1)
        self.optbench("check", "t", status=1)


class FromPython(WatchTest):
    def test_a_result_is_true_only_for_a_pass_and_shows_its_causes(self):
        self.watch("record(rule=eps_in_root)", "--json", "-", status=1)
        result = optbench.check(self.folder / "t")
        self.assertEqual((bool(result), result.status), (False, "FAIL"))
        self.assertEqual((result.failures[0].check, result.failures[0].step), ("step", 1))
        self.assertIn(result.failures[0].cause, repr(result))

    def test_it_takes_allowances_needs_no_pytorch_and_writes_nothing(self):
        self.watch("record(skips=20)", "--json", "-", status=1)
        code = (
            "import optbench, sys\n"
            "assert not optbench.check('t') and optbench.check('t', allow='skips')\n"
            "assert 'torch' not in sys.modules"
        )
        package = PROGRAM.parents[1] / "lib/python"
        self.finish(["env", "-i", f"PYTHONPATH={package}", sys.executable, "-B", "-c", code], 0)
        self.assertEqual(os.listdir(self.folder), ["t"])
        with self.assertRaisesRegex(ValueError, "does not exist"):
            optbench.check(self.folder / "none")


class PassingThrough(WatchTest):
    def test_words_and_streams(self):
        line = "echo in | optbench watch -- sh -c 'cat; echo \"$@\" >&2' . --bf16 -- --help ''"
        done = self.shell(line, 3)
        self.assertTrue(done.stdout.startswith("in\n"))
        self.assertIn("--bf16 -- --help \n", done.stderr)

    def test_a_report_on_standard_output_moves_the_jobs_to_standard_error(self):
        done = self.watch("record(); print('loss 3')", "--json", "-")
        self.assertEqual(json.loads(done.stdout)["exit_status"], 0)
        self.assertIn("loss 3", done.stderr)

    def test_dispositions_the_mask_and_open_files(self):
        look = "sh -c 'grep -E \"Sig(Blk|Ign)\" /proc/self/status; ls /proc/self/fd'"
        for lead in ("", "trap '' PIPE HUP CHLD; "):
            plain = self.shell(f"{lead}exec {look}").stdout
            watched = self.shell(f"{lead}exec optbench watch -- {look}", 3).stdout
            self.assertEqual(watched.partition("\nNO VERDICT")[0], plain)

    def test_a_signal_to_the_watch_or_to_its_group_reaches_the_job_once(self):
        process = self.start(LISTENER)
        self.assertEqual(process.stdout.readline(), "ready\n")
        for number in SIGNALS[:-1]:
            for send in (os.kill, os.killpg):
                send(process.pid, number)
                self.assertEqual(process.stdout.readline(), f"{number.name}\n")
                time.sleep(0.3)
        process.send_signal(signal.SIGUSR2)
        self.assertTrue(self.outcome(process, 0).startswith("1 pass"))

    def test_the_job_has_the_terminal_and_gets_its_ctrl_c_once(self):
        keyboard, terminal = pty.openpty()
        self.addCleanup(os.close, keyboard)

        def take_terminal():
            default_signals()
            os.close(os.open(os.ttyname(0), os.O_RDWR))

        code = "assert os.tcgetpgrp(0) == os.getpgrp() and input() == 'go'" + LISTENER
        process = self.start(code, stdin=terminal, preexec_fn=take_terminal)
        os.close(terminal)
        os.write(keyboard, b"go\n")
        self.assertEqual(process.stdout.readline(), "ready\n")
        os.write(keyboard, b"\x03")
        self.assertEqual(process.stdout.readline(), "SIGINT\n")
        time.sleep(0.5)
        process.send_signal(signal.SIGUSR2)
        self.assertTrue(self.outcome(process, 0).startswith("1 pass"))

    def test_a_job_that_a_signal_ends_is_still_judged(self):
        process = self.start("record(rule=eps_in_root); print(flush=True); wait_for('never')")
        process.stdout.readline()
        process.terminate()
        self.assertIn("ended by SIGTERM", self.outcome(process, 1))


class Startup(WatchTest):
    LOOK = (
        "import sys; print(sys.path, sorted(sys.modules), "
        "getattr(sys.modules.get('sitecustomize'), '__file__', None))"
    )

    def test_a_process_with_no_pytorch_is_as_it_would_have_been(self):
        (self.folder / "own").mkdir()
        command = f'{sys.executable} -B -c "{self.LOOK}"'
        for lead, own in [
            ("env -u PYTHONPATH", ""),
            ("PYTHONPATH=own", "print('mine')"),
            ("PYTHONPATH=own", "import not_there"),
        ]:
            (self.folder / "own/sitecustomize.py").write_text(own)
            plain = self.shell(f"{lead} {command}")
            watched = self.shell(f"{lead} optbench watch --trace t -- {command}", 3)
            self.assertEqual(watched.stdout.partition("\nNO VERDICT")[0], plain.stdout)
            self.assertEqual(watched.stderr, plain.stderr)

    def test_the_package_is_found_with_nothing_installed(self):
        code = "import optbench; print(optbench.check.__module__, optbench.__file__)"
        done = self.shell(f"env -u PYTHONPATH optbench watch -- {sys.executable} -Bc '{code}'", 3)
        module, path = done.stdout.split()[:2]
        self.assertEqual(module, "optbench.checking")
        self.assertTrue(Path(path).samefile(ROOT / "tools/python/optbench/__init__.py"))

    def test_a_recorder_that_cannot_start_ends_no_job_and_leaves_no_verdict(self):
        (self.folder / "torch.py").write_text("")
        done = self.watch("record(); import torch; print('went on')", status=3)
        self.assertIn("went on", done.stdout)
        self.assertIn("the recorder failed: it could not start", one_line(done.stdout))
        self.optbench("check", "t", status=3)


class WhileRunning(WatchTest):
    def test_a_failure_is_shown_once_and_what_is_only_unfinished_is_not(self):
        process = self.start(
            "record(skips=20); record('optimizer-2', rank=0)\n"
            "record('optimizer-3', eps_in_root); wait_for('more')\n"
            "for step in train([4, 5], eps_in_root): step.save(Path('t/optimizer-3'))\n"
            "record('optimizer-4', eps_in_root); wait_for('end')"
        )
        text = ""
        for awaited, release in (("optimizer-3", "more"), ("optimizer-4", "end")):
            while awaited not in text:
                text += (line := process.stderr.readline())
                self.assertTrue(line, text)
            (self.folder / release).touch()
        self.assertEqual((text + process.stderr.read()).count("FAIL"), 2, text)
        self.assertIn("FAIL at step 1 in t/optimizer-3: step check:", text)
        self.outcome(process, 1)


class Nodes(WatchTest):
    def two_nodes(self, second, *flags):
        """Rank 0's command ends before rank 1 has written anything."""
        first = self.start("wait_for('up'); record(rank=0); open('done', 'w')", *flags)
        return first, self.start(f"open('up', 'w'); wait_for('done'); time.sleep(0.5); {second}")

    def test_the_trace_is_judged_once_and_whole_and_all_exit_with_that(self):
        for second, status in [
            ("record(rank=1)", 0),
            ("record(rank=1, rule=eps_in_root)", 1),
            ("record(rank=1); sys.exit(1)", 3),
        ]:
            nodes = self.two_nodes(second, "--html", "page.html")
            text = " ".join(self.outcome(node, status) for node in nodes)
            self.assertEqual((text.count("2 ranks"), text.count("Report: results")), (1, 1), text)
            self.assertIn("</html>", (self.folder / "page.html").read_text())
            self.shell("rm -r t up done page.html")

    def test_one_watch_for_each_rank_shares_one_id(self):
        code = (
            "open(f'up-{n}', 'w').write(str(WATCH['id'])); [wait_for(f'up-{k}') for k in range(8)]"
        )
        nodes = [self.start(f"n = {n}; {code}; n < 2 and record(rank=n)") for n in range(8)]
        self.assertEqual(sum("Report:" in self.outcome(node, 0) for node in nodes), 1)
        self.assertEqual(len({path.read_text() for path in self.folder.glob("up-*")}), 1)

    def test_a_watch_that_is_killed_does_not_hang_the_other(self):
        first, second = self.two_nodes("record(rank=1); os.killpg(0, 9)")
        self.assertIn("ended before its command", self.outcome(first, 3))
        self.outcome(second, -9)

    def test_a_watch_on_another_host_is_awaited_until_it_falls_silent(self):
        process = self.start("record(); print(flush=True); wait_for('go')")
        process.stdout.readline()
        other = self.folder / "t/.watch/1/watch-000001-far"
        other.write_text('{"host": "far", "locked_on": "another kernel"}')
        (self.folder / "go").touch()
        self.assertIn("waiting for the other watches", process.stderr.readline())
        os.utime(other, (time.time() - 600,) * 2)
        process.wait(timeout=60)

    def test_a_signal_ends_the_wait(self):
        first = self.start("wait_for('up')")
        self.start("open('up', 'w'); wait_for('never')")
        self.assertIn("waiting for the other watches", first.stderr.readline())
        first.terminate()
        self.assertIn("optbench check t", self.outcome(first, 3))
