"""The check of the direction of includes."""

import sys

from harness import ROOT, CommandTest


class Layers(CommandTest):
    def faults(self, root, status):
        return self.finish([sys.executable, ROOT / "tools/dev.d/layers.py", root], status).stdout

    def test_the_project_keeps_to_its_layout(self):
        self.assertEqual(self.faults(ROOT, 0), "")

    def test_each_kind_of_wrong_include_is_found(self):
        for name, line in {
            "lib/optim/a.h": '#include "lib/verify/check.h"',
            "lib/reference/b.h": '#include "kernels/codecs.h"',
            "lib/core/c.h": "#include <kernels/codecs.h>",
            "kernels/d.cu": '#include "kernels/../lib/core/text.h"',
            "lib/step/f.h": '#include "lib/workload/model.h"',
            "lib/extra/e.h": "",
        }.items():
            (self.folder / name).parent.mkdir(parents=True)
            (self.folder / name).write_text(line)
            self.assertIn(name, self.faults(self.folder, 1))

    def test_a_crowded_folder_is_found(self):
        (self.folder / "lib/run").mkdir(parents=True)
        for number in range(50):
            (self.folder / f"lib/run/{number}.h").touch()
        self.assertIn("lib/run has 50 source files", self.faults(self.folder, 1))
