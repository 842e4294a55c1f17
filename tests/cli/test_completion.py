"""Each script, in its own shell."""

import shutil
import unittest

from harness import CommandTest


class Completion(CommandTest):
    def offers(self, line):
        return self.shell(
            f"source <(optbench completion bash); COMP_LINE='{line}' COMP_POINT={len(line)}; "
            '_optbench; echo "${COMPREPLY[@]}"'
        ).stdout.split()

    def test_commands_flags_values_suites_and_files(self):
        (self.folder / "sheet.json").touch()
        for line, words in {
            "optbench co": ["compare", "completion"],
            "optbench run --exp": ["--exp-avg-dtype", "--exp-avg-sq-dtype"],
            "optbench compare --mar": ["--markdown"],
            "optbench run --rounding ": ["nearest", "stochastic"],
            "optbench run --rounding=s": ["stochastic"],
            "optbench plan --moment-dtype fp32,b": ["fp32,bf16"],
            "optbench run quick sh": ["shapes", "sheet.json"],
            "optbench run --from sh": [],
            "optbench watch --st": ["--steps", "--strict"],
            "optbench watch -- python --st": [],
        }.items():
            self.assertEqual(self.offers(line), words, line)

    @unittest.skipUnless(shutil.which("fish"), "it needs fish")
    def test_fish(self):
        line = "optbench completion fish | source; complete -C 'optbench plan --moment-dtype b'"
        self.assertEqual(self.finish(["fish", "--no-config", "-c", line], 0).stdout, "bf16\n")

    @unittest.skipUnless(shutil.which("zsh"), "it needs zsh")
    def test_zsh_even_before_its_own_completion_is_set_up(self):
        # The real compadd works only while a line is being edited.
        line = (
            "ZDOTDIR=$PWD; source <(optbench completion zsh); compadd() { print ${(P)2} }; "
            "words=(optbench plan --moment-dtype b) CURRENT=4; $_comps[optbench]"
        )
        self.assertEqual(self.finish(["zsh", "-fc", line], 0).stdout, "bf16\n")

    def test_an_unknown_shell_is_refused(self):
        self.assertIn("bash, fish, zsh", self.optbench("completion", "csh", status=2).stderr)
