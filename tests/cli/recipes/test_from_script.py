"""--from on launch scripts and lists of arguments."""

from harness import ROOT
from recipe_harness import EXAMPLES, RecipeTest

START = "torchrun pretrain_gpt.py --bf16"


class Scripts(RecipeTest):
    def test_it_takes_what_bash_would_pass(self):
        script = ROOT / "tests/data/recipes/every-construct.bash"
        self.shell(
            f"torchrun() {{ printf '%s\\n' \"${{@:4}}\" >passed; }}; source '{script}' >/dev/null"
        )
        (self.folder / "passed").write_text(
            (self.folder / "passed").read_text() + "--nproc_per_node 2"
        )
        self.assertEqual(self.listed(script), self.listed("passed"))
        self.assert_takes(
            script,
            lr="0.0003",
            adam_beta1="0.8",
            adam_beta2="0.98",
            adam_eps=None,
            clip_grad="0.5",
            weight_decay="0.2",
            lr_warmup_iters="21",
            lr_decay_iters="1000",
            params_dtype=None,
            dp="2",
        )
        self.assert_takes(script, "--set", "1=big", params_dtype="fp16", clip_grad="2")

    def test_scopes_and_inner_commands_are_bashs(self):
        (self.folder / "torchrun").write_text('#!/bin/sh\necho "$*" >passed')
        (self.folder / "torchrun").chmod(0o755)
        start = "torchrun pretrain_p.py --lr 1"
        uses = f"; {start} --weight-decay $N"
        for text in [
            "N=4; f() { local N=1; }; f" + uses,
            "N=4; (N=1); N=2 true; true | N=3" + uses,
            'N=1; eval "N=4"' + uses,
            "N=1; for i in a b c; do N=$((N*2)); [ $i = b ] && break; done" + uses,
            'N=4; M=a-b; if [ $M = "a*" ]; then N=1; fi; [[ $M == *"-"* ]] || N=2' + uses,
            "set -- --n 4; while [ $# -gt 0 ]; do case $1 in --n) N=$2;; esac; shift; done" + uses,
            f"A=(--weight-decay 1); A[1]=4; {start} ${{A[@]}}",
            f"bash -c \"{start} --weight-decay '4' --bf16; echo done\n# --adam-eps 1\"",
            f"export O='--weight-decay 4'; sh -c '{start} --seed 1 $O'",
            f'O=4; C="{start} --weight-decay \\$O 2>&1 | cat"; eval $C',
            f"A=$(cat <<END\n--weight-decay 4\nEND\n); {start} --seed 1 $(echo --bf16) $A",
        ]:
            with self.subTest(text):
                self.shell(
                    f"PATH=.:$PATH bash {self.write(text)}; sed -i s/^pretrain_p.py// passed"
                )
                self.assertEqual(self.listed("train.sh"), self.listed("passed"))
                self.assert_takes("train.sh", weight_decay="4")

    def test_a_file_of_the_same_name_is_not_sourced(self):
        self.write("R=1", "env.sh")
        self.assertIn("$R is not set", self.refusal(self.write(f". /team/env.sh; {START} --lr $R")))

    def test_nothing_is_executed(self):
        self.write(f"touch a\nX=$(touch b)\nY=`touch c`\neval 'touch d'\necho >e\n{START} --lr 0.5")
        self.assert_takes("train.sh", lr="0.5")
        self.assertEqual([path.name for path in self.folder.iterdir()], ["train.sh"])

    def test_it_asks_for_what_it_cannot_know(self):
        for text, words, answer in [
            (f"{START} --lr $RATE", "$RATE is not set. Give --set RATE=VALUE, or --lr", "RATE=0.5"),
            (f"RATE=$(cat f)\n{START} --lr $RATE", "'cat f' is not run", "RATE=0.5"),
            (f"{START} --lr $1", "--set 1=VALUE", "1=0.5"),
            (f"for r in 1 2; do {START} --lr $r; done", "it loops over $r", "r=0.5"),
            (f"r=1; if [ -f x ]; then r=2; fi\n{START} --lr $r", "test on line 1", "r=0.5"),
            (f"r=1; read r\n{START} --lr $r", "command on line 1", "r=0.5"),
            (f"r=1; ((++r))\n{START} --lr $r", "command on line 1", "r=0.5"),
            (f"r=1; printf -v r 2\n{START} --lr $r", "command on line 1", "r=0.5"),
            (f"{START} --lr 1; {START} --lr 2", "several trainings", "lr=0.5"),
            (f"{START} $MORE", "may hold any setting", "MORE=--lr 0.5"),
            (f"{START} --lr 0.5 --seed 1 $EXTRA_ARGS", "may hold any setting", "EXTRA_ARGS="),
            (f"{START} --lr fast", "'fast' is not a number", "lr=0.5"),
            (START, "it has no lr", "lr=0.5"),
        ]:
            self.assertIn(words, self.refusal(self.write(text)), text)
            self.assert_takes("train.sh", "--set", answer, lr="0.5")

    def test_a_flag_that_may_not_be_passed_is_in_doubt_and_the_others_are_not(self):
        self.write(
            'A="--lr 0.5"\nif [ "$LOW" = 1 ]; then A="$A --exp-avg-dtype bf16"; fi\n'
            f'if [ -d x ]; then A="--load x $A"; fi\n{START} $A'
        )
        self.assertIn("Give --set LOW=VALUE, or --exp-avg-dtype", self.refusal("train.sh"))
        self.assert_takes("train.sh", "--moment-dtype", "fp16", lr="0.5", exp_avg_dtype="fp16")
        self.assert_takes("train.sh", "--set", "LOW=1", exp_avg_dtype="bf16")
        self.assert_takes("train.sh", "--set", "LOW=0", exp_avg_dtype=None)
        self.assertIn("did you mean 'LOW'", self.refusal("train.sh", "--set", "LOE=0"))

    def test_the_launch_is_found_however_it_is_wrapped(self):
        (self.folder / "conf.sh").write_text("R=0.5")
        for text in [
            'cmd="python pretrain_x.py --bf16 --lr 0.5"\necho $cmd --lr 1\nsrun -l sh -c "${cmd}"',
            f'source "$(dirname "$0")/conf.sh"\n{START} --lr $R',
            f"sbatch <<END\n# --fp16\n{START} \\\n --lr 0.5\nEND",
            f"if [ $# -lt 1 ]; then exit 1; fi\n{START} --lr 0.5",
            f"[ -d data ] || exit 1\n{START} --lr 0.5 # --lr 1\n  --fp16",
            f"if [ -d a ]; then {START} --lr 0.5 --load a; else {START} --lr 0.5; fi",
            'OPTIONS="--bf16 --lr 0.5"',
            "# a list\n--bf16\n--lr\n0.5\n",
        ]:
            with self.subTest(text):
                self.assert_takes(self.write(text, "job"), lr="0.5", params_dtype=None)

    def test_arguments_may_be_json_or_yaml(self):
        for name, text in [
            ("job.json", '["--bf16", "--lr", "0.5"]'),
            ("job.yaml", "MODEL_ARGS:\n  --bf16: true\n  --lr: 0.5\n"),
        ]:
            self.assert_takes(self.write(text, name), lr="0.5", params_dtype=None)

    def test_the_last_value_of_a_flag_counts(self):
        for name, text in [
            ("job.sh", f"{START} --lr 1 --lr 0.5"),
            ("job.yaml", "MODEL_ARGS:\n  --lr: 1\n  --lr: 0.5\nMODEL_ARGS_2: {--lr: 2}"),
        ]:
            self.assert_takes(self.write(text, name), lr="0.5")
        unordered = self.write("b: {--lr: 1}\na: {--lr: 2}", "job.yaml")
        self.assertIn("given twice", self.refusal(unordered))

    def test_megatrons_rules_and_defaults(self):
        aware = "--bf16 --use-precision-aware-optimizer"
        for flags, expected in {
            "": {"params_dtype": "fp32", "lr_decay_style": "linear", "weight_decay": None},
            "--fp16": {"loss_scale": "dynamic", "main_grads_dtype": "fp16"},
            "--fp16 --loss-scale 8 --accumulate-allreduce-grads-in-fp32": {
                "loss_scale": "8",
                "main_grads_dtype": None,
            },
            "--bf16 --grad-reduce-in-bf16": {"main_grads_dtype": "bf16", "main_params_dtype": None},
            f"{aware} --exp-avg-dtype uint8": {
                "main_params_dtype": "remainder",
                "exp_avg_dtype": "fp8",
            },
            f"{aware} --fp8-format hybrid --fp8-recipe mxfp8": {
                "main_params_dtype": None,
                "fp8_recipe": "mxfp8",
            },
            "--bf16 --fp8-recipe mxfp8": {"fp8_recipe": None},
            "--clip-grad -1 --sequence-parallel": {"clip_grad": "0", "sequence_parallel": None},
            "--train-samples 8000 --lr-warmup-samples 80 --global-batch-size 8": {
                "lr_decay_iters": "1000",
                "lr_warmup_iters": "10",
            },
            f"{aware} --fp8-recipe mxfp8": {"main_params_dtype": None},
            "--bf16 --grad-reduce-in-bf16 --accumulate-allreduce-grads-in-fp32": {
                "main_grads_dtype": "bf16"
            },
            "--bf16 --use-megatron-fsdp --megatron-fsdp-main-grads-dtype bf16": {
                "main_grads_dtype": "bf16",
                "use_distributed_optimizer": "true",
            },
            "--lr-warmup-tokens 640 --lr-decay-tokens 6400 --global-batch-size 8 --seq-length 8": {
                "lr_decay_iters": "100",
                "lr_warmup_iters": "10",
            },
            "--train-iters 900 --weight-decay-incr-style linear --end-weight-decay 0.5": {
                "weight_decay_incr_iters": "900"
            },
            "--num-rollout 9": {"params_dtype": None, "use_distributed_optimizer": "true"},
            "--optimizer sgd": {"optimizer": "sgd", "sgd_momentum": None},
        }.items():
            with self.subTest(flags):
                self.assert_takes(self.write(f"--lr 0.5 {flags}"), **expected)

    def test_a_flag_that_is_nearly_a_known_one_is_another_flag(self):
        self.write("--lr 0.5 --bf16 --vocab-file gpt2-vocab.json")
        self.assertEqual(self.planned("train.sh")["from"]["ignored"], ["--vocab-file"])
        self.write("MODEL_ARGS:\n  --lr: 0.5\n  --vocab-file: ${DATA}/vocab.json", "test.yaml")
        self.assert_takes("test.yaml", lr="0.5")

    def test_flags_with_no_bearing_are_counted_and_the_report_lists_them(self):
        self.write("--lr 0.5 --bf16 --seed 3 --seq-length 8")
        self.assertIn("Ignored:   2 keys", self.optbench("list", "--from", "train.sh").stderr)
        self.assertEqual(self.planned("train.sh")["from"]["ignored"], ["--seed", "--seq-length"])

    def test_bad_syntax_names_its_line(self):
        for text, words in [
            ("a\nb 'c", "line 2"),
            ("if a; then\nb", "expected 'fi'"),
            ("ls", "none of"),
        ]:
            self.assertIn(words, self.refusal(self.write(text)))


class Commands(RecipeTest):
    script = EXAMPLES / "megatron.sh"

    def test_plan_has_the_whole_model_and_layout(self):
        (case,) = self.planned(self.script)["cases"]
        self.assertEqual(case["ownership"]["elements"], 8_030_261_248)
        self.assertEqual([case["config"][axis] for axis in ("tp", "pp", "dp")], [2, 2, 8])

    def test_run_prints_its_sources_and_its_repro_needs_no_file(self):
        done = self.optbench("run", "--from", self.script, "--steps", "3", "--json", "report.json")
        for words in ("Took:      lr=0.0003", "adam_eps=1e-08", "dp=2", "--num-layers", "$LR"):
            self.assertIn(words, done.stdout)
        (case,) = self.report("--from", self.script, "--steps", "3")["cases"]
        self.assertIn("--world 32 asks for all", " ".join(case["warnings"]))
        self.assertNotIn("--from", case["repro"])
        self.assertIn(case["digest"], self.shell(case["repro"] + " --json -").stdout)

    def test_flags_win_and_multiply(self):
        cases = self.listed(self.script, "--moment-dtype", "bf16,fp8", "--world", "8", "--lr", "1")
        self.assertEqual(
            [(c["exp_avg_dtype"], c["dp"], c["lr"]) for c in cases],
            [("bf16", "2", "1"), ("fp8", "2", "1")],
        )

    def test_a_suite_keeps_what_it_varies(self):
        self.write('{"lr": 1, "model": "64", "adam_beta2": [0.9, 0.99]}', "suite.json")
        cases = self.listed(self.script, "suite.json")
        self.assertEqual(
            [(c["lr"], c["adam_beta2"], c["model"], c.get("tp")) for c in cases],
            [("0.0003", "0.9", "64", None), ("0.0003", "0.99", "64", None)],
        )

    def test_any_layout_gets_a_model_that_it_divides(self):
        for layout in ["8 16 1 2048", "3 5 1 30", "2 2 16 512", "1 1 8 8"]:
            tp, pp, ep, world = layout.split()
            self.write(
                f"--lr 1e-3 --bf16 --use-distributed-optimizer --nproc-per-node {world} "
                f"--tensor-model-parallel-size {tp} "
                f"--pipeline-model-parallel-size {pp} --expert-model-parallel-size {ep}"
            )
            (case,) = self.report("--from", "train.sh", "--steps", "2")["cases"]
            self.assertTrue(1 < case["config"]["world"] <= 64, layout)

    def test_bench_times_one_rank(self):
        flags = ("--model", "4096", "--rounds", "3", "--backend", "cpu")
        self.assertIn(
            "main_params_dtype=remainder",
            self.optbench("bench", "--from", self.script, *flags).stdout,
        )

    def test_the_recipe_is_never_overwritten(self):
        self.assertIn(
            "reads", self.refusal(self.write("--lr 1"), "--json", "train.sh", command="run")
        )
