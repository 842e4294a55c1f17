"""Each way to install, tried as a user would: outside the checkout, and with a bare environment.

pip's builds take the options of the build under test, so ccache has their objects. Without ccache
each is a whole build, as the conda environment's is the first time.
"""

import json
import os
import re
import shlex
import shutil
import sys
import unittest
from importlib.metadata import Distribution

from harness import PROGRAM, ROOT, CommandTest

BUILD = PROGRAM.parents[1]
BUILD_OPTIONS = dict(
    re.findall(r"^(\w+):\w+=(.*)$", (BUILD / "CMakeCache.txt").read_text(), re.MULTILINE)
)
DEPENDENCIES = re.findall(
    r"^fetch_library\((\w+)", (ROOT / "cmake/dependencies.cmake").read_text(), re.MULTILINE
)
BASELINE = ROOT / "results/baselines/quick.json"
TORCH_PYTHON = os.environ["OPTBENCH_TORCH_PYTHON"]

JOB = """
import sys, torch
torch.manual_seed(0)
model = torch.nn.Linear(64, 64)
optimizer = torch.optim.AdamW(model.named_parameters(), betas=(0.9, 0.95))
for step in range(1, 9):
    optimizer.zero_grad()
    model(torch.randn(16, 64)).square().mean().backward()
    if step == 5 and "broken" in sys.argv:
        optimizer.state[model.weight]["exp_avg"].zero_()
    optimizer.step()
torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, sys.argv[1] + ".pt")
print("recorded by", sys.modules["optbench"].__file__)
"""
# A model that optbench does not have built in.
MAMBA = {
    "model_type": "mamba",
    "architectures": ["MambaForCausalLM"],
    "vocab_size": 256,
    "hidden_size": 64,
    "num_hidden_layers": 2,
}


class InstallTest(CommandTest):
    def setUp(self):
        super().setUp()
        self.work = self.folder / "my work"
        self.work.mkdir()

    def as_user(self, *words, status=0, **variables):
        """Runs a command in the user's folder. `python3` has PyTorch, and nothing has optbench."""
        path = f"{os.path.dirname(TORCH_PYTHON)}:/usr/bin:/bin"
        variables = {"PATH": path, "OMP_NUM_THREADS": 1, "LC_CTYPE": "C.UTF-8"} | variables
        settings = (f"{name}={value}" for name, value in variables.items())
        return self.finish(["env", "-i", "-C", self.work, *settings, *words], status)

    def assert_works(self, program, top, python=None):
        """Uses every part of an installation that finds a file or starts Python.

        `top` is the folder of its bin, lib and share. `python` is the interpreter into which pip
        installed it, if pip did.
        """
        files = self.files_of(top)
        self.as_user("python3", "-c", "import optbench", status=1)
        self.assertEqual(
            self.as_user(program, "--version").stdout, self.optbench("--version").stdout
        )
        # The tarball has a launcher in bin, and the program in libexec.
        binary = next(top.glob("libexec/optbench"), top / "bin/optbench")
        self.assertNotIn(str(ROOT), self.as_user("ldd", binary, *top.glob("lib/liboptb*")).stdout)
        self.assert_gives_the_same_digests(program)
        self.assert_watches(program, top)
        self.assert_leaves_the_job_its_environment(program)
        self.assert_reads_checkpoints_and_advises(program)
        self.assert_reads_models_and_recipes(program)
        self.as_user(program, "run", "--model", "64", "--steps", "2", "--subject", "torch")

        code = "from optbench import check; print(check('honest').status, check('broken').status)"
        variables = {} if python else {"PYTHONPATH": top / "lib/python"}
        checked = self.as_user(python or "python3", "-c", code, **variables)
        self.assertEqual(checked.stdout, "PASS FAIL\n")
        self.assertEqual(self.files_of(top), files, "an installation may be read-only")

    def files_of(self, top):
        files = (file for file in top.rglob("*") if "__pycache__" not in file.parts)
        return {file: file.stat().st_mtime_ns for file in files if file.is_file()}

    def assert_gives_the_same_digests(self, program):
        shutil.copy(BASELINE, self.work)
        self.as_user(program, "run", "quick", "--backend", "cpu", "--baseline", BASELINE.name)
        ours, stored = (
            [case["digest"] for case in json.loads(path.read_text())["cases"]]
            for path in (self.work / "results/latest.json", BASELINE)
        )
        self.assertEqual(ours, stored)

    def assert_watches(self, program, top, *before_python, **variables):
        (self.work / "job.py").write_text(JOB)
        for name, status in (("honest", 0), ("broken", 1)):
            job = (*before_python, "python3", "job.py", name)
            watch = (program, "watch", "--trace", name, "--", *job)
            printed = self.as_user(*watch, status=status, **variables).stdout
            self.assertIn(f"recorded by {top.resolve()}/lib/python/optbench/", printed)

    def assert_leaves_the_job_its_environment(self, program, **variables):
        """A watched job has the variables and the ignored signals that it would have alone."""

        def inherited(*watch, status):
            show = ("cat", "/proc/self/status", "/proc/self/environ")
            printed = self.as_user(*watch, *show, status=status, top="mine", **variables).stdout
            pairs = re.findall(r"(SigIgn):\t(\w+)|(\w+)=([^\0]*)\0", printed)
            found = {signals or name: mask or value for signals, mask, name, value in pairs}
            # The recorder needs the first two, and a shell sets the others as it starts.
            ours = ("PYTHONPATH", "OPTBENCH_WATCH", "PWD", "SHLVL", "_")
            return {name: value for name, value in found.items() if name not in ours}

        alone = inherited(status=0)
        self.assertLess({"SigIgn", "top"}, set(alone))
        self.assertEqual(inherited(program, "watch", "--", status=3), alone)

    def assert_reads_checkpoints_and_advises(self, program):
        self.as_user(program, "check", "honest.pt")
        self.as_user(program, "diff", "honest.pt", "broken.pt", status=1)
        for source in ("honest", "honest.pt"):
            advice = json.loads(self.as_user(program, "advise", source, "--json", "-").stdout)
            self.assertLess(advice["recommendation"]["state_bytes_per_param"], 12)

    def assert_reads_models_and_recipes(self, program):
        (self.work / "config.json").write_text(json.dumps(MAMBA))
        shutil.copy(ROOT / "examples/recipes/torchtitan.toml", self.work)
        sources = ("--from", "torchtitan.toml", "--model", "config.json", "--tp", "1")
        (case,) = json.loads(self.as_user(program, "plan", *sources, "--json", "-").stdout)["cases"]
        self.assertEqual((case["config"]["model"], case["config"]["lr"]), ("config.json", 3e-4))

    def assert_has_licences(self, top, *others):
        """Checks for the licences of optbench, of each listed dependency and of `others`."""
        licences = top / "share/doc/optbench"
        self.assertEqual((licences / "LICENSE").read_text(), (ROOT / "LICENSE").read_text())
        self.assertIn("eigen", DEPENDENCIES)
        for name in (*DEPENDENCIES, *others):
            self.assert_has_licence(licences / "third-party" / name)

    def assert_has_licence(self, folder):
        texts = {file.name: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        self.assertNotIn("NOT-FOUND", texts, folder)
        text = b"".join(texts.values())
        self.assertRegex(
            text, rb"(?i)licen[cs]e|permission|redistribut", f"{folder} has no licence"
        )
        for name in re.findall(rb"common-licenses/([\w.-]+\d)", texts.get("copyright", b"")):
            self.assertIn(name.decode(), texts, folder)

    def assert_bundle_has_licences(self, top):
        """Also checks for those of each library that is copied in, and of NVIDIA's code."""
        files = (*top.glob("lib/*.so*"), *top.glob("runtime/*"))
        copied = [file.name.split(".")[0] for file in files if "optbench" not in file.name]
        has_cuda = b"cudaMalloc" in (top / "lib/liboptbench_optim.so.0").read_bytes()
        self.assert_has_licences(top, *copied, *["cuda_runtime", "nvtx"] * has_cuda)

    def assert_declares_licence(self, environment):
        (folder,) = environment.glob("lib/*/site-packages/optbench*.dist-info")
        package = Distribution.at(folder)
        self.assertEqual(package.metadata["License-Expression"], "Apache-2.0")
        self.assertEqual(package.read_text("licenses/LICENSE"), (ROOT / "LICENSE").read_text())


class Pip(InstallTest):
    def setUp(self):
        super().setUp()
        self.environment = self.folder / "my env"
        self.python = self.environment / "bin/python"
        self.finish([sys.executable, "-m", "venv", self.environment], 0)

    def python_module(self, *words):
        # The sources are unpacked under TMPDIR, and ccache makes paths under its base relative.
        variables = (f"TMPDIR={self.folder}", f"CCACHE_BASEDIR={self.folder}")
        self.finish(["env", "-u", "PYTHONPATH", *variables, self.python, "-m", *words], 0)

    def options_of_this_build(self):
        pattern = r"CMAKE_(CXX|CUDA)_COMPILER(_LAUNCHER)?|OPTBENCH_(CUDA|CUDA_ARCHITECTURES|WERROR)"
        options = [item for item in BUILD_OPTIONS.items() if re.fullmatch(pattern, item[0])]
        # Within the sources, so that relative paths are those of the build under test.
        return ["-Cbuild-dir=build", *(f"-Ccmake.define.{name}={value}" for name, value in options)]

    def assert_pip_installed_it(self):
        (top,) = self.environment.glob("lib/*/site-packages/optbench/native")
        for line in self.finish(["ldd", top / "bin/optbench"], 0).stdout.splitlines():
            self.assertRegex(line, r"site-packages|vdso|ld-linux|lib(c|m|stdc\+\+|gcc_s)\.so")
        self.assert_declares_licence(self.environment)
        self.assert_bundle_has_licences(top)
        self.assert_works(self.environment / "bin/optbench", top, self.python)

    def test_a_wheel_that_is_built_from_the_sdist_works(self):
        self.python_module("pip", "install", "build")
        self.python_module("build", "--outdir", "dist", *self.options_of_this_build(), ROOT)
        self.python_module("pip", "install", "--no-index", *self.folder.glob("dist/*.whl"))
        self.assert_pip_installed_it()

    def test_pip_installs_from_git(self):
        self.python_module("pip", "install", *self.options_of_this_build(), f"git+{ROOT.as_uri()}")
        self.assert_pip_installed_it()

    def test_the_recorder_alone_has_every_file_of_the_package(self):
        def files_in(package):
            files = (file for file in package.rglob("*.*") if "__pycache__" not in file.parts)
            return {file.relative_to(package) for file in files}

        # setuptools leaves files among the sources that it builds.
        sources = shutil.copytree(ROOT / "tools/python", self.folder / "sources")
        self.python_module("pip", "install", sources)
        (package,) = self.environment.glob("lib/*/site-packages/optbench")
        self.assertEqual(files_in(package), files_in(ROOT / "tools/python/optbench"))
        self.assert_declares_licence(self.environment)


class Tarball(InstallTest):
    def setUp(self):
        super().setUp()
        # Other architectures would rebuild the program under test.
        architectures = shlex.quote(BUILD_OPTIONS["OPTBENCH_CUDA_ARCHITECTURES"])
        made = self.shell(f"OPTBENCH_CUDA_ARCHITECTURES={architectures} {ROOT}/tools/dev tarball")
        self.top = self.folder / "a node"
        self.top.mkdir()
        tarball = made.stdout.splitlines()[-1]
        self.finish(["tar", "-xf", tarball, "-C", self.top, "--strip-components", "1"], 0)

    def test_it_works_wherever_it_lies_and_through_a_link(self):
        self.assert_bundle_has_licences(self.top)
        (self.folder / "link").symlink_to("a node/bin/optbench")
        self.assert_works(self.folder / "link", self.top)

    def test_its_own_runtime_stays_out_of_the_watched_job(self):
        host = self.folder / "host"
        host.mkdir()
        (host / "libstdc++.so.6").write_text("too old for the program, but not what the job loads")
        self.as_user(self.top / "libexec/optbench", "--version", status=127, LD_LIBRARY_PATH=host)
        program = self.top / "bin/optbench"
        self.assert_leaves_the_job_its_environment(program, LD_LIBRARY_PATH=host)
        self.assert_watches(program, self.top, "env", "-u", "LD_LIBRARY_PATH", LD_LIBRARY_PATH=host)

    @unittest.skipUnless(os.geteuid() == 0, "making an empty system takes root")
    def test_it_needs_no_package_and_no_root(self):
        self.shell(
            f"set -e; chmod 755 .; cp {BASELINE} .; mkdir bin dev; mkdir -m 777 tmp; "
            "install -m 666 /dev/null dev/null; "
            "for name in sh readlink; do cp $(command -v busybox) bin/$name; done; "
            'chroot --userspec 65534:65534 . /bin/sh -c "cd /tmp && PATH=/bin '
            "'/a node/bin/optbench' run quick --backend cpu --baseline /quick.json\""
        )


class CMake(InstallTest):
    def test_an_installation_can_be_moved_and_serves_a_consumer(self):
        self.shell(f"cmake --install {BUILD} --prefix first && mv first 'my prefix'")
        top = self.folder / "my prefix"
        self.assert_bundle_has_licences(top)
        self.assert_works(top / "bin/optbench", top)
        self.shell(
            f"cp -r {ROOT}/examples . && cmake -S examples/installed -B consumer "
            f"'-DCMAKE_PREFIX_PATH={top}' "
            "&& cmake --build consumer && consumer/train && consumer/train_sharded"
        )

    def test_a_downloaded_library_brings_its_licence_or_the_installation_says_so(self):
        for name in ("cli11", "json"):
            (self.folder / name / "include").mkdir(parents=True)
        (self.folder / "cli11/License.md").write_text("Permission is granted.")
        (self.folder / "CMakeLists.txt").write_text(
            "cmake_minimum_required(VERSION 3.25)\nproject(libraries CXX)\n"
            f"include({ROOT}/cmake/dependencies.cmake)\n"
        )
        installed = self.shell(
            "cmake -B build -DOPTBENCH_FETCH=AUTO "
            "-DCMAKE_DISABLE_FIND_PACKAGE_{CLI11,nlohmann_json}=ON "
            "-DFETCHCONTENT_SOURCE_DIR_CLI11=$PWD/cli11 -DFETCHCONTENT_SOURCE_DIR_JSON=$PWD/json "
            "&& DESTDIR=$PWD/staged cmake --install build --prefix /opt"
        )
        licences = self.folder / "staged/opt/share/doc/optbench/third-party"
        self.assertEqual(os.listdir(licences / "cli11"), ["License.md"])
        self.assertEqual(list(licences.glob("*/NOT-FOUND")), [licences / "json/NOT-FOUND"])
        self.assertIn(
            "code of json, whose licence was not found", " ".join(installed.stderr.split())
        )

    @unittest.skipUnless(shutil.which("micromamba"), "it needs micromamba")
    def test_the_conda_environment_builds_it(self):
        self.shell(f"micromamba create --yes --prefix $PWD/env --file {ROOT}/environment.yml")
        # Each run has a new environment, so ccache must know its compiler by content.
        cached = "CCACHE_BASEDIR=$PWD CCACHE_COMPILERCHECK=content"
        within = f"{cached} micromamba run --prefix $PWD/env"
        launcher = BUILD_OPTIONS.get("CMAKE_CXX_COMPILER_LAUNCHER", "")
        self.shell(
            f"{within} cmake -S {ROOT} -B build -G Ninja -DOPTBENCH_TESTS=OFF "
            f"-DOPTBENCH_FETCH=OFF -DOPTBENCH_CUDA=OFF -DCMAKE_CXX_COMPILER_LAUNCHER={launcher} "
            f"&& {within} cmake --build build -j $(nproc) "
            f"&& {within} cmake --install build --prefix env"
        )
        self.assertNotIn("/usr/lib", self.shell("ldd env/bin/optbench").stdout)
        top = self.folder / "env"
        self.assert_has_licences(top)
        self.assert_works(top / "bin/optbench", top)
