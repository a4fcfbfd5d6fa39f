"""The link between the processes: the loopback of a network namespace that only they use."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

_ALONE = ["unshare", "--user", "--map-root-user", "--net"]
_ENTERED_FROM = "SIDE_BY_SIDE_OUTER_NAMESPACE"
_SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])


def isolate(*more_arguments: str) -> bool:
    """Starts this program again in a new namespace. Returns whether it now runs in one."""
    current = os.readlink("/proc/self/ns/net")
    if os.environ.get(_ENTERED_FROM, current) != current:
        _run("ip", "link", "set", "lo", "up")
        return True
    if not all(shutil.which(tool, path=_SEARCH_PATH) for tool in ("unshare", "ip", "tc")):
        return False
    if subprocess.run([*_ALONE, "true"], check=False, capture_output=True).returncode:
        return False
    os.execvpe(
        _ALONE[0], [*_ALONE, *sys.orig_argv, *more_arguments], os.environ | {_ENTERED_FROM: current}
    )


def limit(gigabits: float | None) -> None:
    """Sets the rate that both directions share, or lifts the limit."""
    shape = ["tbf", "rate", f"{gigabits}gbit", "burst", "1mb", "latency", "200ms"]
    if gigabits is not None:
        _run("tc", "qdisc", "replace", "dev", "lo", "root", *shape)
    elif "tbf" in _run("tc", "qdisc", "show", "dev", "lo"):
        _run("tc", "qdisc", "del", "dev", "lo", "root")


def bytes_so_far() -> int:
    return int(Path("/proc/net/dev").read_text().partition("lo:")[2].split()[0])


def _run(*command: str) -> str:
    return subprocess.check_output(command, text=True, env={"PATH": _SEARCH_PATH})
