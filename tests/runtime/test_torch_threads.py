"""Taking turns on the cores with torch's threads."""

import os
import subprocess
import sys

import pytest

from rudac.runtime.drivers import workers
from rudac.runtime.interop import torch_threads

torch = pytest.importorskip("torch")


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.skipif(sys.platform != "linux", reason="only there are torch's threads parked")
def test_torchs_threads_sleep_during_a_call_and_work_after_it(two_threads):
    """It takes a process of its own, where no other library's threads use any time."""
    script = """if True:
        import time, torch
        from rudac.runtime.interop import torch_threads

        def wait():
            start = time.process_time() - time.thread_time()
            time.sleep(0.02)
            print(time.process_time() - time.thread_time() - start)

        torch.set_num_threads(2)
        x = torch.ones(1 << 20)
        for _ in range(9):
            assert (x + x).sum() == 2 << 20
            torch_threads.while_parked(wait)
    """
    spinning = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    spent = subprocess.check_output([sys.executable, "-c", script], env=spinning, timeout=120).split()
    assert sorted(map(float, spent))[4] < 0.001
    with pytest.raises(ZeroDivisionError):
        torch_threads.while_parked(lambda: 1 // 0)
    assert not torch_threads._openmp(os.getpid()).omp_in_parallel()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_does_not_wait_for_torchs_threads(two_threads):
    torch.ones(1 << 20).sum()
    child = torch.multiprocessing.get_context("fork").Process(
        target=torch_threads.while_parked, args=(int,), daemon=True
    )
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_no_more_workers_than_torch_has_threads(monkeypatch):
    monkeypatch.delenv("RUDAC_THREADS", raising=False)
    monkeypatch.setattr(workers, "thread_count", lambda: 8)
    monkeypatch.setattr(workers, "_default_count", workers._default_count.__wrapped__)
    assert [workers.count_beside(threads) for threads in (1, 3, 8, 16)] == [1, 3, 8, 8]
    monkeypatch.setenv("RUDAC_THREADS", "8")
    assert workers.count_beside(1) is None
