"""The GPU kit's scripts: limits, verdicts and the archive. No stage here uses a GPU."""

import os
import shutil
import signal
import subprocess
import tarfile
from collections import Counter

from harness import PROGRAM, ROOT, CommandTest

SCRIPTS = ROOT / "tools/gpu-kit"
BENCH = f"{PROGRAM} bench --model 4096 --moment-dtype fp32,bf16 --rounds 3 --backend cpu"
# In place of a program, it says how it was called. Its `info` has NCCL only where that is named.
ECHO = """#!/bin/sh
if [ "$1" = info ]; then
  echo "gpu   none at all (sm_0)"
  echo "nccl  ${OPTBENCH_NCCL:-none: no library}"
fi
echo "$* nccl=$OPTBENCH_NCCL separate=$OPTBENCH_SEPARATE_ARRAYS gpu=$OPTBENCH_REQUIRE_GPU"
"""


def script_with(stages):
    return f"source {SCRIPTS}/parts.sh\npart_1() {{\n{stages}\n}}\nrun_parts 'in a test' r r.tgz 1"


class KitTest(CommandTest):
    def archived(self, name, archive="r.tgz"):
        with tarfile.open(self.folder / archive) as files:
            return files.extractfile(name).read().decode()

    def verdicts(self, name="r/part-1/summary.txt", archive="r.tgz"):
        lines = self.archived(name, archive).splitlines()[1:]
        return {line[12:].split()[0]: line[:11].strip() for line in lines}


class Parts(KitTest):
    def test_only_a_stage_that_ran_whole_and_well_is_a_pass(self):
        for command, verdict, status in (
            ("echo 'PASS: 2 pass, 1 xfail'", "pass", 0),
            ("false", "FAIL", 1),
            ("bash -c 'kill -SEGV $$'", "FAIL", 1),
            ("exit 3", "NO VERDICT", 3),
            ("skip 'it is not installed'", "SKIPPED", 3),
            (f"{PROGRAM} run --model 64 --steps 2 --subject scalar --dp 1,2", "NO VERDICT", 3),
            ("echo '[  SKIPPED ] 1 test'", "NO VERDICT", 3),
            ("echo '[  PASSED  ] 0 tests.'", "NO VERDICT", 3),
            ("eval 'echo FAIL: 1 fail; exit 124'", "FAIL", 1),
        ):
            with self.subTest(command):
                self.shell(script_with(f"stage one 60 {command}\nstage two 60 true"), status)
                self.assertEqual(self.verdicts(), {"one": verdict, "two": "pass"})

    def test_a_stage_that_hangs_leaves_the_next_its_time(self):
        done = self.shell(script_with("stage hangs 1 sleep 600\nstage next 60 true"), 3)
        self.assertEqual(self.verdicts(), {"hangs": "NO VERDICT", "next": "pass"})
        self.assertIn("it ran out of time", done.stdout)

    def test_a_stage_has_the_time_that_those_before_it_left(self):
        self.shell(script_with("stage first 60 true\nstage second 0 true"))

    def test_the_speeds_are_printed_and_kept(self):
        printed = self.shell(script_with(f"stage speed 60 {BENCH}")).stdout
        for text in (printed, self.archived("r/part-1/speeds.txt")):
            self.assertRegex(text, r"\n +2 pass +bf16 bf16 +[0-9.]+ [um]s ")
            self.assertRegex(text, r"#2: [0-9.]+x #1")

    def test_a_signal_or_a_kill_leaves_the_archive_of_all_that_had_finished(self):
        os.mkfifo(self.folder / "started")
        waits = f"bash -c 'echo $$ >{self.folder}/started; exec sleep 600'"
        script = script_with(f"stage one 60 echo done\nstage two 60 {waits}\nstage three 60 true")
        for number, status, second in (
            (signal.SIGTERM, 3, "NO VERDICT"),
            (signal.SIGHUP, 3, "NO VERDICT"),
            (signal.SIGKILL, -signal.SIGKILL, "UNFINISHED"),
        ):
            with (
                self.subTest(number),
                subprocess.Popen(
                    ["bash", "-c", script], cwd=self.folder, stdout=subprocess.DEVNULL
                ) as kit,
            ):
                stage = int((self.folder / "started").read_text())
                kit.send_signal(number)
                self.assertEqual(kit.wait(), status)
                if number == signal.SIGKILL:
                    os.kill(stage, signal.SIGKILL)
                else:
                    self.assertRaises(ProcessLookupError, os.kill, stage, 0)
                self.assertEqual(
                    self.verdicts(), {"one": "pass", "two": second, "three": "UNFINISHED"}
                )
                self.assertEqual(self.archived("r/part-1/one.log"), "done\n")

    def test_an_archive_that_cannot_be_written_is_found_before_any_stage_runs(self):
        script = script_with("stage one 60 touch ../../ran").replace("r.tgz", "missing/r.tgz")
        self.shell(script, 2)
        self.assertFalse((self.folder / "ran").exists())


class Kit(KitTest):
    def test_each_part_ends_within_nine_minutes(self):
        seconds = Counter()
        for line in self.finish([SCRIPTS / "run", "--list"], 0).stdout.splitlines():
            part, _, limit = line.split()
            seconds[part] += int(limit)
        self.assertEqual(list(seconds), ["1", "2", "3"])
        # The rest is for the last stage's grace and for the archive.
        self.assertLessEqual(max(seconds.values()), 9 * 60 - 20)

    def test_without_a_gpu_there_is_no_verdict_and_the_parts_share_one_archive(self):
        shutil.copytree(SCRIPTS, self.folder / "kit")
        (self.folder / "kit/bin").symlink_to(PROGRAM.parent)
        for part in "12":
            done = self.shell(f"CUDA_VISIBLE_DEVICES= kit/run --archive all.tgz {part}", 3)
            self.assertIn("there is no usable GPU", done.stdout)
        for part in "12":
            verdicts = self.verdicts(f"gpu-reports/part-{part}/summary.txt", "all.tgz")
            self.assertEqual(set(verdicts.values()), {"SKIPPED", "UNFINISHED"})

    def test_nccl_is_found_in_a_wheel_and_only_the_sanitizers_get_separate_arrays(self):
        shutil.copytree(SCRIPTS, self.folder / "kit")
        files = {f"kit/bin/{name}": ECHO for name in ("optbench", "optbench_tests")}
        files |= {"kit/bin/compute-sanitizer": ECHO, "site/nvidia/nccl/lib/libnccl.so.2": ""}
        files |= {"site/nvidia/__init__.py": "", "site/torch.py": "raise ImportError"}
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)
            (self.folder / name).chmod(0o755)
        settings = "CUDA_VISIBLE_DEVICES=0 PATH=$PWD/kit/bin:$PATH PYTHONPATH=$PWD/site"
        done = self.shell(f"{settings} kit/run 3", 3)
        self.assertRegex(done.stdout, "SKIPPED +pytorch .* python3 has no PyTorch")
        for stage, call in (
            ("nccl", "nccl=/.*/site/nvidia/nccl/lib/libnccl.so.2 separate= gpu=1"),
            ("nccl-dp-1", "--comm nccl .* nccl=/.*/libnccl.so.2"),
            ("racecheck", "--tool racecheck .*/gpu: nccl= separate=1 gpu=1"),
            ("speed-sizes", "--backend cuda .* separate= "),
        ):
            log = self.archived(f"gpu-reports/part-3/{stage}.log", "gpu-reports.tar.gz")
            self.assertRegex(log, call)

    def test_bad_arguments_are_refused(self):
        for arguments in (["4"], ["--archive"], ["--archive", "."]):
            self.assertIn("Usage", self.finish([SCRIPTS / "run", *arguments], 2).stderr)
