"""Each way to install, tried outside the checkout. They build the project again, and are slow."""

import json
import os
import shutil
import sys
import unittest

from harness import PROGRAM, ROOT, CommandTest

BASELINE = ROOT / "results/baselines/quick.json"
GATE = f"run quick --backend cpu --baseline {BASELINE}"
BUILD_FLAGS = "-C cmake.define.OPTBENCH_CUDA=OFF"


class Install(CommandTest):
    def assert_works(self, program):
        """From an empty folder, and with the digests of this build."""
        self.shell(f"mkdir empty && cd empty && env -i {program} {GATE}")
        report = json.loads((self.folder / "empty/results/latest.json").read_text())
        self.assertEqual(report["summary"]["pass"], 8)
        # Only a process that ran watch's sitecustomize can import the package here.
        job = f"{sys.executable} -c 'import optbench; print(optbench.check.__name__)'"
        watched = self.shell(f"cd empty && env -i {program} watch -- {job}", 3)
        self.assertTrue(watched.stdout.startswith("check\n"), watched.stderr)
        shutil.rmtree(self.folder / "empty")

    def pip_install(self, what):
        self.shell(f"{sys.executable} -m venv env && env -u PYTHONPATH env/bin/pip install {what}")
        self.assert_works(self.folder / "env/bin/optbench")
        self.assertEqual(
            self.shell("env -i env/bin/optbench --version").stdout,
            self.optbench("--version").stdout,
        )

    def test_a_wheel_has_the_program_its_libraries_and_the_recorder(self):
        self.shell(f"{sys.executable} -m pip wheel --no-deps {BUILD_FLAGS} {ROOT}")
        self.pip_install("optbench-*.whl")
        (packages,) = self.folder.glob("env/lib/*/site-packages")
        for line in self.shell(f"ldd {packages}/optbench/native/bin/optbench").stdout.splitlines():
            self.assertRegex(line, r"site-packages|vdso|ld-linux|lib(c|m|stdc\+\+|gcc_s)\.so")
        torch = os.environ["OPTBENCH_TORCH_PYTHON"]
        (self.folder / "job.py").write_text(
            "import optbench, torch\nmodel = torch.nn.Linear(8, 8)\n"
            "optimizer = torch.optim.AdamW(model.parameters())\n"
            "optbench.record(optimizer, model, 'trace', steps=[1])\n"
            "model(torch.ones(8)).sum().backward()\noptimizer.step()\n"
        )
        self.shell(
            f"mkdir path && cp -r {packages}/optbench path && PYTHONPATH=path {torch} job.py"
        )
        self.shell("env -i env/bin/optbench check trace")
        self.shell(
            f"env -i env/bin/optbench run --model 64 --steps 2 --subject torch "
            f"--subject-python {torch}"
        )

    def test_pip_installs_from_git(self):
        self.pip_install(f"{BUILD_FLAGS} git+file://{ROOT}")

    def unpack_tarball(self):
        tarball = self.shell(f"{ROOT}/tools/dev tarball").stdout.splitlines()[-1]
        self.shell(f"mkdir 'a node' && tar -xf {tarball} -C 'a node' --strip-components 1")

    def test_the_tarball_runs_wherever_it_lies(self):
        self.unpack_tarball()
        (self.folder / "link").symlink_to("a node/bin/optbench")
        self.assert_works(self.folder / "link")

    @unittest.skipUnless(os.geteuid() == 0, "making an empty system takes root")
    def test_the_tarball_needs_no_package_and_no_root(self):
        self.unpack_tarball()
        self.shell(
            f"set -e; chmod 755 .; cp {BASELINE} .; mkdir bin dev; mkdir -m 777 tmp; "
            "install -m 666 /dev/null dev/null; "
            "for name in sh readlink; do cp $(command -v busybox) bin/$name; done; "
            'chroot --userspec 65534:65534 . /bin/sh -c "cd /tmp && PATH=/bin '
            "'/a node/bin/optbench' run quick --backend cpu --baseline /quick.json\""
        )

    def test_cmake_installs_it_for_a_consumer(self):
        self.shell(f"cmake --install {PROGRAM.parents[1]} --prefix first && mv first prefix")
        self.assert_works(self.folder / "prefix/bin/optbench")
        self.shell(
            f"cp -r {ROOT}/examples . && cmake -S examples/installed -B consumer "
            "-DCMAKE_PREFIX_PATH=$PWD/prefix "
            "&& cmake --build consumer && consumer/train && consumer/train_sharded"
        )

    @unittest.skipUnless(shutil.which("micromamba"), "it needs micromamba")
    def test_the_conda_environment_builds_it(self):
        self.shell(f"micromamba create --yes --prefix $PWD/env --file {ROOT}/environment.yml")
        within = "micromamba run --prefix $PWD/env"
        self.shell(
            f"{within} cmake -S {ROOT} -B build -G Ninja -DOPTBENCH_TESTS=OFF "
            "-DOPTBENCH_FETCH=OFF -DOPTBENCH_CUDA=OFF "
            f"&& {within} cmake --build build -j $(nproc) "
            f"&& {within} cmake --install build --prefix env"
        )
        self.assertNotIn("/usr/lib", self.shell("ldd env/bin/optbench").stdout)
        self.assert_works(self.folder / "env/bin/optbench")
