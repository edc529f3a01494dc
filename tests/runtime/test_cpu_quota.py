"""The default number of workers in a container, on made-up copies of the kernel's files."""

import os

import pytest

from rudac.runtime.drivers import cgroups
from rudac.runtime.drivers.workers import thread_count


@pytest.fixture
def workers(tmp_path, monkeypatch):
    """The default on 16 CPUs. Each mount is a file system, its root and its folder."""

    def workers(memberships, mounts, files):
        lines = ["20 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw"]
        lines += [f"21 20 0:9 {root} {tmp_path}/{folder} rw - {system} none rw" for system, root, folder in mounts]
        for name, text in (files | {"cgroup": memberships, "mountinfo": "\n".join(lines)}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return thread_count()

    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(cgroups, "cpu_quota", cgroups.cpu_quota.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.delenv("RUDAC_THREADS", raising=False)
    return workers


UNIFIED = [("cgroup2", "/", "v2")]


@pytest.mark.parametrize(
    ("limit", "count"),
    [
        ("300000 100000", 3),
        ("75000 50000", 2),
        ("1000 100000", 1),
        ("9000000 100000", 16),
        ("max 100000", 16),
        ("", 16),
    ],
)
def test_version_2(workers, limit, count):
    assert workers("0::/", UNIFIED, {"v2/cpu.max": limit}) == count


@pytest.mark.parametrize(("quota", "count"), [("250000", 3), ("-1", 16)])
@pytest.mark.parametrize(("root", "folder"), [("/", "v1/docker/a"), ("/docker/a", "v1")], ids=["whole", "branch"])
def test_version_1(workers, root, folder, quota, count):
    files = {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}
    memberships = "5:cpuset:/other\n4:cpu,cpuacct:/docker/a\n0::/"
    assert workers(memberships, [("cgroup", "/other", "sets"), ("cgroup", root, "v1"), *UNIFIED], files) == count


def test_the_tightest_of_the_groups_above_counts(workers):
    files = {"v2/pods/cpu.max": "400000 100000", "v2/pods/a/cpu.max": "800000 100000", "v2/b/cpu.max": "1 100000"}
    assert workers("0::/pods/a/task", UNIFIED, files) == 4


def test_the_setting_overrides_the_quota(workers, monkeypatch):
    monkeypatch.setenv("RUDAC_THREADS", "5")
    assert workers("0::/", UNIFIED, {"v2/cpu.max": "100000 100000"}) == 5


def test_a_system_without_control_groups(workers):
    assert thread_count() == 16
