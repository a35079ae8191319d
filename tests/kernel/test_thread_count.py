import pytest
from support.processes import run_python

from shardwise.kernel.threads import cpu_quotas

V1 = "4:memory:/job\n3:cpuset:/job\n2:cpu,cpuacct:/job/step\n0::/\n"


def v1(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": quota, f"cpu/{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/\n", {"cpu.max": "250000 100000"}, [3]),
        ("0::/\n", {"cpu.max": "max 100000"}, []),
        ("0::/job/a:b\n", {"job/a:b/cpu.max": "max 1000", "job/cpu.max": "4000 1000"}, [4]),
        ("0::/job\n", {"other/cpu.max": "1000 1000"}, []),
        (V1, v1("job/step", 800_000) | v1("job", 50_000) | v1(".", -1), [8, 1]),
        (V1, v1(".", 200_000), [2]),  # A container, which sees the host's name for its group.
        ("", {}, []),
    ],
)
def test_quotas_of_both_versions_and_of_enclosing_groups_count(tmp_path, membership, files, cpus):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}".strip() + "\n" * bool(text))
    assert list(cpu_quotas(tmp_path / "membership", tmp_path)) == cpus


def test_the_workers_of_a_data_loader_divide_the_cpus():
    pytest.importorskip("torch", reason="PyTorch is not installed")
    code = """
        from torch.utils.data import DataLoader
        from shardwise.kernel import threads
        threads._usable_cpus = lambda: 64
        print(threads.thread_count())
        print(*DataLoader(range(3), num_workers=3, multiprocessing_context="fork",
                          collate_fn=lambda _: threads.thread_count()))
    """
    assert run_python(code, SHARDWISE_THREADS="").split() == ["64", "22", "21", "21"]


@pytest.mark.parametrize(("processes", "expected"), [(True, 3), (False, 64)])
def test_a_dask_worker_process_takes_as_many_as_it_has_threads(processes, expected):
    code = f"""
        from distributed import Client
        def count():
            from shardwise.kernel import threads
            threads._usable_cpus = lambda: 64
            return threads.thread_count()
        with Client(n_workers=1, threads_per_worker=3, processes={processes}, host="127.0.0.1",
                    protocol="tcp", dashboard_address=None) as client:
            print(client.submit(count).result())
    """
    assert int(run_python(code, SHARDWISE_THREADS="")) == expected
