"""Reading the machine's limits, and sharing it with torch."""

import os
import subprocess
import sys

import pytest

from vllm_cairn_cpu import _host, _memory


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))

    def with_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return tmp_path

    return with_files


V2 = {"proc/self/cgroup": "0::/pod/app"}
V1 = {"proc/self/cgroup": "5:memory:/job\n4:cpu,cpuacct:/job"}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "max 100000"}, 8),
        (V2 | {"sys/fs/cgroup/pod/cpu.max": "350000 100000"}, 3),
        (V2 | {"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (V2 | {"sys/fs/cgroup/cpu.max": "6400000 100000"}, 8),
        *(
            (
                V1
                | {
                    "sys/fs/cgroup/cpu/job/cpu.cfs_quota_us": quota,
                    "sys/fs/cgroup/cpu/job/cpu.cfs_period_us": "100000",
                },
                cores,
            )
            for quota, cores in (("200000", 2), ("-1", 8))
        ),
    ],
)
def test_cores_are_within_affinity_and_quota(machine, files, cores):
    assert _host.cores(machine(files)) == cores


@pytest.mark.parametrize(
    "files",
    [
        V2 | {"sys/fs/cgroup/pod/memory.max": "1000", "sys/fs/cgroup/pod/app/memory.max": "max"},
        V1 | {"sys/fs/cgroup/memory/job/memory.limit_in_bytes": "1000"},
    ],
)
def test_memory_is_within_the_cgroup(machine, files):
    usage = {
        "sys/fs/cgroup/pod/memory.stat": "anon 300\nfile 600",
        "sys/fs/cgroup/memory/job/memory.stat": "total_rss 300\ntotal_cache 600",
    }
    root = machine(files | usage)
    assert (_host.total_memory(root), _host.available_memory(root)) == (1000, 700)


@pytest.mark.parametrize(
    ("cpuinfo", "best"),
    [
        ("flags : avx2 fma f16c avx512f avx512bw avx512vl avx512dq", "avx512"),
        ("flags : avx2 fma f16c avx512f", "avx2"),
        ("flags : sse2 avx", "portable"),
        ("Features : fp asimd", "portable"),
        ("Features : fp asimd fphp asimdhp asimdrdm asimddp asimdfhm", "dotprod"),
        ("Features : fp asimd asimddp sve svei8mm svebf16 i8mm", "dotprod"),
        ("Features : fp asimd asimddp sve svei8mm svebf16 i8mm bf16", "i8mm"),
    ],
)
def test_the_best_instruction_set_comes_first(machine, cpuinfo, best):
    assert _host.instruction_sets(machine({"proc/cpuinfo": cpuinfo}))[0] == best


def test_a_forked_child_can_use_torchs_threads_and_the_kernels():
    program = """
import os, signal, torch
from vllm_cairn import ops
from vllm_cairn.kernels import install_kernels
from vllm_cairn_cpu._device import CpuDevice
from vllm_cairn_cpu._kernels import kernels_of
from vllm_cairn_cpu._native import Library, library_path

def work():
    torch.set_num_threads(2)
    install_kernels(kernels_of(Library(library_path("portable"), threads=2)))
    return ops.rms_norm(torch.ones(512, 512).softmax(-1), None, 0).sum()

CpuDevice.prepare_process()
expected = work()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(int(work() != expected))
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_small_matrices_share_a_region_until_the_last_is_gone():
    shelf = _memory._Shelf()
    first, second = shelf.take(1000).fill_(1), shelf.take(70)
    assert second.data_ptr() == first.data_ptr() + 1024
    del first
    assert not second.any()
    del second
    assert shelf._region() is None


@pytest.mark.parametrize(
    ("ranks", "threads", "share"), [(3, 2, [2, 3]), (3, 4, None), (9, 1, None)]
)
def test_ranks_keep_to_their_own_cores_if_there_are_enough(monkeypatch, ranks, threads, share):
    bound = {}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(os, "sched_setaffinity", bound.__setitem__)
    _host.keep_to_share(1, ranks, threads)
    assert bound.get(0) == share
