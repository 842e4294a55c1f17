"""Arguments, exit statuses and what a person sees."""

import json
import re
import shutil

from harness import ROOT, SMALL, CommandTest, safetensors_bytes


class OpenQuestions(CommandTest):
    def test_a_run_that_cannot_answer_what_was_asked_is_no_verdict_beside_one_that_can(self):
        for flags, words in [
            (("--lr", "0.001,0", "--weight-decay", "0"), "zero for every weight"),
            (("--lr", "0.001,1e6", "--params-dtype", "fp16", "--weight-decay", "0"), "diverged"),
            (("--moment-dtype", "fp32,bf16", "--checks", "step,drift"), "drift not checked"),
        ]:
            answered, unanswered = self.report(*SMALL, *flags, status=3)["cases"]
            self.assertEqual((answered["status"], unanswered["no_verdict"]), ("pass", True))
            self.assertIn(words, unanswered["reason"])

    def test_a_pass_names_what_it_did_not_check(self):
        words = " ".join(self.optbench("run", *SMALL, "--moment-dtype", "fp32,bf16").stdout.split())
        self.assertIn("drift in 1 case (", words.partition("Not checked: ")[2])


class Help(CommandTest):
    def commands(self):
        return self.offers("", ".")

    def offers(self, *words):
        return self.optbench("completion", "--words", "\n".join(words)).stdout.split()

    def test_each_page_fits_a_screen_and_the_long_one_has_every_flag(self):
        overview = self.optbench("--help").stdout
        self.assertEqual(self.optbench(status=2).stderr, overview)
        for command in self.commands():
            with self.subTest(command):
                self.assertIn(f"\n  {command} ", overview)
                page = self.optbench(command, "--help").stdout
                whole = self.optbench(command, "--help-all").stdout
                self.assertEqual(self.optbench("help", command).stdout, page)
                self.assertIn(f"\n  optbench {command}", page.partition("\nExamples")[2])
                self.assertLessEqual(len(page.splitlines()), 42)
                self.assertLessEqual(max(map(len, (overview + page + whole).splitlines())), 100)
                if command != "completion":
                    offered = set(self.offers(command, "--", ".")) - {"--help", "--help-all"}
                    self.assertEqual(set(re.findall(r"(?m)^  (--\S+)", whole)), offered)

    def test_the_long_page_gives_an_axis_its_default_and_its_values(self):
        whole = " ".join(self.optbench("run", "--help-all").stdout.split())
        self.assertRegex(whole, r" --lamb-eps [^-]+ Default: 1e-06\. Values: a number from 0 ")
        self.assertRegex(whole, r" --framework NAME .+: torchtitan, torchtune, ")

    def test_the_examples_are_accepted(self):
        shutil.copy(ROOT / "examples/recipes/megatron.sh", self.folder / "train.sh")
        shutil.copy(ROOT / "examples/my_optimizer.py", self.folder)
        self.optbench("run", *SMALL, "--trace", "trace-1-rank", "--json", "before.json")
        examples = re.findall(r"(?m)^  (optbench .*)", self.optbench("--help-all").stdout)
        self.assertGreater(len(examples), 25)
        for example in examples:
            # Their cases are selected but not run, and a job is replaced by one that does nothing.
            line = re.sub(r" -- .*", " -- true", example)
            line += " --filter none" if line.split()[1] in ("run", "bench") else ""
            with self.subTest(example):
                done = self.shell(f"({line}) >/dev/null; test $? != 2 || echo refused")
                if done.stdout:
                    self.assertRegex(done.stderr, "does not exist|No such file|has no step")


class Explanations(CommandTest):
    def test_every_column_and_mark_that_is_shown_has_a_legend_and_no_other(self):
        layouts = ("--dp", "1,2", "--moment-dtype", "fp32,bf16")
        table, legend = self.optbench("run", *SMALL, *layouts).stdout.split("\n\n")[:2]
        heads = re.search(r"# status (.*) time", table)[1].split()
        self.assertLessEqual({"m", "v", "ref", "update", "topo", "repl"}, set(heads))
        self.assertCountEqual(re.findall(r"(?m)(?:^  |(?<=^.{52}))(\w+)  +\w", legend), heads)
        self.assertCountEqual(
            re.findall(r"(\S+): ", legend.splitlines()[-1]), ["equal", "ok", "-", "?"]
        )

    def test_clipping_that_never_happens_warns_only_whoever_asked_for_it(self):
        run = ("run", "--model", "300", "--steps", "3", "--backend", "cpu", "--strict")
        self.assertNotIn("clip", self.optbench(*run).stdout)
        (plain,) = self.report(*run[1:])["cases"]
        (asked,) = self.report(*run[1:], "--clip-grad", "1", status=3)["cases"]
        self.assertEqual(asked["digest"], plain["digest"])
        self.assertIn("clipping not checked", self.shell(asked["repro"]).stdout)
        self.optbench(*run)
        self.optbench(*run, "--clip-grad", "1", "--resume", status=3)

    def test_whatever_does_not_pass_says_what_to_do_next(self):
        for flags, status, words in (
            (("--moment-dtype", "fp8", "--grads", "wide"), 1, "optbench advise"),
            (("--moment-dtype", "fp8", "--grads", "wide", "--seed", "1,2"), 1, "as for #1"),
            (("--fault", "B10", "--subject", "scalar"), 1, "optbench run faults"),
            (("--lr", "0", "--weight-decay", "0"), 3, "change the setting"),
            (("--subject", "torch", "--subject-python", "/bin/false"), 3, "--subject-python"),
            (("--subject", "scalar", "--dp", "2"), 3, "every case was skipped"),
            (("--lr", "1e-7", "--strict"), 3, "--strict gives no verdict"),
            (("--filter", "none"), 3, "optbench list"),
        ):
            with self.subTest(flags):
                text = self.optbench("run", *SMALL, *flags, status=status).stdout
                steps = re.findall(r"(?m)^ *[Nn]ext: (.*(?:\n {6}.*)*)", text)
                self.assertIn(words, " ".join(steps[-1].split()))

    def test_the_exports_of_a_failure_say_it_too(self):
        lossy = ("--moment-dtype", "fp8", "--grads", "wide")
        self.optbench("run", *SMALL, *lossy, "--html", "r.html", "--junit", "r.xml", status=1)
        for name in ("r.html", "r.xml"):
            self.assertIn("next: give the state", (self.folder / name).read_text())


class Commands(CommandTest):
    def test_a_pass_prints_a_table_and_saves_a_report(self):
        text = self.optbench("run", *SMALL, "--moment-dtype", "fp32,bf16").stdout
        self.assertRegex(text, r"2 pass +bf16 bf16 equal")
        self.assertIn("PASS: 2 pass", text)
        self.assertIn("Tested: optbench on cpu", text)
        self.assertNotIn("\x1b", text)
        self.assertLessEqual(max(len(line) for line in text.splitlines()), 100)
        saved = json.loads((self.folder / "results/latest.json").read_text())
        self.assertEqual(saved["summary"]["pass"], 2)

    def test_a_failure_exits_1_and_says_where_and_how_to_repeat_it(self):
        text = self.optbench("run", *SMALL, "--moment-dtype=fp8", "--grads=wide", status=1).stdout
        self.assertRegex(text, r"exp_avg_sq: [^;]*underflowed")
        self.assertRegex(text, r"step 3, rank 0, master of weight\[\d+\]")
        self.assertRegex(text, r"expected \S+ \(0x[0-9a-f]{8}\), got \S+ \(0x[0-9a-f]{8}\)")
        self.assertIn("repro: optbench run ", text)

    def test_bad_usage_exits_2_with_the_choices_and_writes_nothing(self):
        for arguments, expected in [
            ((), "Subcommands"),
            (("rnu",), "bench, check, compare, completion, diff, info, list"),
            (("run", "--moment-dtyp", "bf16"), "did you mean '--moment-dtype'"),
            (("run", "--lr"), "--lr needs a value; see optbench run --help"),
            (("diff", "one"), "optbench diff FIRST SECOND"),
            (("run", "--isa", "z80"), "scalar"),
            (("run", "--trace-steps", "1"), "--trace"),
            (("run", "--params-dtype", "fp16", "--main-params-dtype", "remainder"), "needs bf16"),
            (("list", "nothing"), "quick, bitwise"),
            (("info", "extra"), "unknown argument 'extra'"),
        ]:
            with self.subTest(arguments):
                self.assertIn(expected, self.optbench(*arguments, status=2).stderr)
        self.assertEqual(list(self.folder.iterdir()), [])

    def test_no_verdict_exits_3(self):
        self.assertIn("no case ran", self.optbench("run", "--filter", "none", status=3).stdout)
        self.assertIn("TiB", self.optbench("run", "--model", "llama3-70b", status=3).stdout)
        missing = self.shell("CUDA_VISIBLE_DEVICES= optbench run --backend cuda", status=3)
        self.assertIn("cannot use CUDA", missing.stdout)

    def test_output_that_is_lost_is_no_pass(self):
        run = f"run {' '.join(SMALL)}"
        self.shell(f"optbench {run} --trace t --json r.json")
        commands = (run, "check t", "diff t t", "compare r.json r.json", "report r.json", "plan")
        for command in (*commands, "list", "info", "completion bash", "--help", "--version"):
            for redirection in (">/dev/full", ">&-"):
                with self.subTest(command=command, redirection=redirection):
                    done = self.shell(f"optbench {command} {redirection}", 3)
                    self.assertEqual(done.stderr.count("cannot write to standard output"), 1)
        for command in commands:
            self.shell(f"optbench {command} --json /dev/full", 3)
        self.shell(f"optbench {run} --json closed.json >&-", 3)
        self.optbench("report", "closed.json")

    def test_a_failure_outranks_lost_output(self):
        run = f"optbench run {' '.join(SMALL)}"
        self.shell(f"{run} --trace a --json a.json && {run} --lr 0.5 --trace b --json b.json")
        for command in ("diff a b", "compare a.json b.json"):
            self.shell(f"optbench {command} --json /dev/full >/dev/full", 1)

    def test_a_reader_that_stops_early_is_harmless(self):
        # The listing is longer than a pipe holds, so the reader is gone before its end.
        seeds = ",".join(map(str, range(1000, 6000)))
        done = self.shell(f"set -o pipefail; optbench list --seed {seeds} | head -1")
        self.assertEqual((done.stdout, done.stderr), ("custom/seed=1000\n", ""))

    def test_a_comma_that_may_be_part_of_a_number_is_refused(self):
        for flag, text, number in (
            ("--lr", "0,001", "0.001"),
            ("--lr", "1,5e-4", "1.5e-4"),
            ("--lr", "0.1,0,01", "0.01"),
            ("--weight-decay", "0,1", "0.1"),
            ("--weight-decay", "0,10", "0.10"),
            ("--adam-beta2", "0,999", "0.999"),
            ("--clip-grad", "0,5", "0.5"),
            ("--lr-warmup-iters", "2,000", "2000"),
            ("--steps", "1,500", "1500"),
            ("--steps", "500,1,500", "1500"),
            ("--loss-scale", "65,536", "65536"),
            ("--ddp-bucket-size", "40,000,000", "40000000"),
            ("--cycle-lengths", "10,000", "10000"),
            ("--model", "1,024x8", "1024x8"),
        ):
            with self.subTest(flag=flag, text=text):
                message = self.optbench("list", flag, text, status=2).stderr
                self.assertIn(f"{flag}: '{text}' is ambiguous", message)
                self.assertIn(f"write {number};", message)
                self.assertIn(f"'{text.replace(',', ', ')}'", message)
        self.assertIn("2000 or 2", self.optbench("list", "--steps", "2.000", status=2).stderr)
        traced = self.optbench("run", "--trace", "t", "--trace-steps", "1,024", status=2)
        self.assertIn("write 1024;", traced.stderr)
        for text in ('{"lr": "0,001"}', '{"model": "4,096"}'):
            (self.folder / "s.json").write_text(text)
            self.assertIn("ambiguous", self.optbench("list", "s.json", status=2).stderr)

    def test_a_true_list_is_taken(self):
        for *arguments, count in (
            ("--state-block", "32,128", 2),
            ("--tp", "1,2,4", 3),
            ("--clip-grad", "0,1", 2),
            ("--clip-grad", "1.000", 1),
            ("--lr", "0,1e-3", 2),
            ("--weight-decay", "0,0.1", 2),
            ("--lr-warmup-iters", "0,100", 2),
            ("--steps", "10,100", 2),
            ("--steps", "1,5,200", 3),
            ("--steps", "01,02", 2),
            ("--seed", "42,123", 2),
            ("--loss-scale", "1,128", 2),
            ("--model", "128,256", 2),
            ("--steps", "1, 500", 2),
            ("--steps", "1", "--steps", "500", 2),
        ):
            with self.subTest(arguments):
                self.assertEqual(len(self.optbench("list", *arguments).stdout.split()), count)

    def test_strict_turns_a_warning_into_no_verdict(self):
        self.optbench("run", *SMALL, "--strict")
        self.optbench("run", *SMALL, "--lr", "1e-7")
        self.optbench("run", *SMALL, "--lr", "1e-7", "--strict", status=3)

    def test_list_shows_what_run_runs(self):
        self.assertRegex(self.optbench("list").stdout, r"(?s)edge-values.*--state-block")
        selection = ("quick", "--steps", "2", "--filter", "*bf16*")
        ids = [case["id"] for case in self.report(*selection)["cases"]]
        self.assertEqual(self.optbench("list", *selection).stdout.splitlines(), ids)
        self.assertEqual(len(ids), 3)

    def test_list_shows_groups(self):
        rules = ("--lr-overrides", "conv=0.5,nothing=1", "--frozen-params", "fc3")
        text = self.optbench("list", "--groups", "--model", "lenet", *rules).stdout
        self.assertIn(
            "(adam, lr 0.5, decay 0.01): 2 tensors, 2,850 elements\n    conv1.weight,", text
        )
        self.assertIn("(adam, lr 0.001, decay 0): 2 tensors, 204 elements\n    fc1.bias,", text)
        self.assertIn("frozen: 2 tensors", text)
        self.assertIn("warning: --lr-overrides 'nothing' matches no tensor", text)

    def test_a_switch_may_stand_alone_before_a_suite(self):
        ids = self.optbench("list", "--amsgrad", "quick", "--maximize", "false,true").stdout.split()
        self.assertEqual(len(ids), 16)
        self.assertTrue(all("amsgrad=true" in case for case in ids))

    def test_repro_repeats_patterns_and_lists(self):
        patterns = ("--lr-overrides", r"regex:h\.[0,1]=0.1", "--lr-decay-style", "lambda-cosine")
        cycles = ("--cycle-lengths", "2, 900", "--warm-up-steps", "1", "--steps", "4")
        (case,) = self.report(*patterns, *cycles, "--no-decay-names", "none")["cases"]
        (again,) = json.loads(self.shell(case["repro"] + " --json -").stdout)["cases"]
        self.assertEqual((again["config"], again["digest"]), (case["config"], case["digest"]))

    def test_every_isa_and_thread_count_gives_one_digest(self):
        info = dict(line.split(None, 1) for line in self.optbench("info").stdout.splitlines())
        isas = info["isa"].split(", ")
        cases = self.report(
            *("--model", "70001+33", "--steps", "2", "--clip-grad", "0.25", "--max-drift", "1"),
            *("--moment-dtype", "fp32,fp8", "--rounding", "stochastic"),
            *("--isa", ",".join(isas), "--threads", "1,2,5"),
        )["cases"]
        self.assertEqual(len(cases), 2 * len(isas) * 3)
        self.assertEqual({case["tested"]["isa"] for case in cases}, set(isas))
        outcomes = {(case["digest"], case["metrics"]["update_error"]) for case in cases}
        self.assertEqual(len(outcomes), 2)

    def test_the_worst_step_error_is_exact_in_any_order_of_tiles(self):
        # Two of this case's ratios are neighbouring doubles, and one thread meets the lower first.
        cases = self.report(
            *("--lr", "0.01", "--weight-decay", "0.5", "--clip-grad", "0.25", "--steps", "4"),
            *("--adam-beta1", "0.25", "--adam-beta2", "0.25", "--microbatches", "8"),
            *("--moment-dtype", "fp8", "--state-block", "32", "--checks", "step"),
            *("--backend", "cpu", "--threads", "1,2,5"),
        )["cases"]
        self.assertEqual({case["checks"][0]["value"] for case in cases}, {0.9999983906756714})

    def test_names_stay_text_and_repro_repeats_the_case(self):
        name = "it's a $(model), \\ \x1b[31m é.safetensors"
        (self.folder / name).write_bytes(safetensors_bytes({"\x1b[2Jw": [0.5, -0.25, 0.125]}))
        arguments = ("--model", name, "--moment-dtype", "bf16", "--max-drift", "0", "--steps", "9")
        text = self.optbench("run", *arguments, status=1).stdout
        self.assertNotIn("\x1b", text)
        self.assertIn("\\x1b[2Jw", text)
        (case,) = self.report(*arguments, status=1)["cases"]
        (again,) = json.loads(self.shell(case["repro"] + " --json -", status=1).stdout)["cases"]
        self.assertEqual((again["config"], again["digest"]), (case["config"], case["digest"]))

    def test_repro_keeps_an_expected_failure(self):
        rule = {"check": "drift", "reason": "r"}
        suite = {"model": 50, "steps": 2, "moment_dtype": "fp8", "seed": [1, 2], "xfail": [rule]}
        (self.folder / "s.json").write_text(json.dumps(suite))
        case = self.report("s.json", "--moment-dtype", "fp32", status=1)["cases"][1]
        (again,) = json.loads(self.shell(case["repro"] + " --json -", status=1).stdout)["cases"]
        self.assertEqual((again["id"], again["reason"]), (case["id"], case["reason"]))

    def test_several_cases_each_get_a_trace_folder(self):
        cases = self.report(*SMALL, "--seed", "1,2", "--trace", "t", "--trace-steps", "2")["cases"]
        self.assertEqual([case["trace"] for case in cases], ["t/case-0001", "t/case-0002"])
        files = [path.name for path in (self.folder / "t/case-0002").iterdir()]
        self.assertEqual(files, ["step-000002.safetensors"])
