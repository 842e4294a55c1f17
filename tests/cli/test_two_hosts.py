"""MPI between two network namespaces, which stand for two hosts. It needs root."""

import os
import shutil
import subprocess

from harness import PROGRAM
from mpi_jobs import LAUNCHER, JobTest, digests

ADDRESSES = ("10.213.0.1", "10.213.0.2")
# Stands for ssh: it enters the second namespace, under a host name of its own.
AGENT = """#!/bin/sh
shift
exec ip netns exec {namespace} unshare --uts sh -c "hostname second; $*"
"""


def ip(*arguments):
    return subprocess.run(["ip", *arguments], capture_output=True, text=True, check=True).stdout


class TwoHosts(JobTest):
    def connect_namespaces(self):
        if os.geteuid() != 0 or not shutil.which("ip"):
            self.skipTest("it needs root and iproute2")
        names = [f"optbench-{os.getpid()}-{side}" for side in "ab"]
        for name in names:
            ip("netns", "add", name)
            self.addCleanup(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        return names

    def test_the_digests_are_those_of_threads(self):
        first, second = self.connect_namespaces()
        agent = self.folder / "agent"
        agent.write_text(AGENT.format(namespace=second))
        agent.chmod(0o755)
        settings = {
            "plm_rsh_agent": agent,
            "btl": "self,tcp",
            "btl_tcp_if_include": "wire",
            "oob_tcp_if_include": "wire",
        }
        # Open MPI cannot tell that the two hosts share their cores.
        settings["mpi_yield_when_idle"] = "1"
        options = [word for name, value in settings.items() for word in ("--mca", name, value)]
        hosts = ("--host", ",".join(f"{address}:4" for address in ADDRESSES), "--bind-to", "none")
        sweep = ("topology", "reshard", "--world", "8")
        self.finish(
            [
                "ip",
                "netns",
                "exec",
                first,
                *LAUNCHER,
                *options,
                *hosts,
                "-n",
                "8",
                PROGRAM,
                "run",
                *sweep,
            ],
            0,
        )
        self.assertEqual(digests(self.latest()), digests(self.report(*sweep)))
        crossed = ip("netns", "exec", first, "cat", "/sys/class/net/wire/statistics/tx_bytes")
        self.assertGreater(int(crossed), 10_000_000)
