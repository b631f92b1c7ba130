"""What a worker starts with, and what the driver does when they have all gone. Everything listens on 127.0.0.1."""

import json
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import dask.config
import pytest
from distributed import Scheduler, Security, SpecCluster, Worker, rpc

from edgewise import EdgewiseError
from edgewise.workers import dask as cluster
from tests import seams

SCRIPT = """
import json, os

# What CUDA and OpenMP would read, if the top of the script used them.
AT_IMPORT = [os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")]

def at_import():
    import sys
    return sys.modules["__mp_main__"].AT_IMPORT

if __name__ == "__main__":
    from edgewise.workers import dask as cluster

    cluster.torch.cuda.device_count = lambda: 2
    cluster.torch.get_num_threads = lambda: 2
    with cluster.start_workers(2, every_gpu=False) as pool:
        print(json.dumps(sorted(pool._client.run(at_import).values())))
"""
QUIET = {"host": cluster.HOST, "dashboard": False, "dashboard_address": f"{cluster.HOST}:0"}


def test_a_worker_has_its_gpu_and_its_share_of_the_threads_before_it_imports_the_script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    variables = os.environ | {"OMP_NUM_THREADS": "2"}
    del variables["CUDA_VISIBLE_DEVICES"]
    done = subprocess.run([sys.executable, tmp_path / "script.py"], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [["0", "1"], ["1", "1"]]


def test_each_port_of_the_local_cluster_admits_only_the_holder_of_its_key():
    with cluster.start_workers(1, every_gpu=False) as pool:
        client = seams.client_of(pool)
        ((address, worker),) = client.scheduler_info()["workers"].items()

        async def identity(address, security):
            async with rpc(address, connection_args=security.get_connection_args("client"), timeout=1) as port:
                return (await port.identity())["type"]

        # This one trusts the cluster, so it is the cluster that turns it down.
        other_key = Security.temporary()
        other_key.tls_ca_file = client.security.tls_ca_file
        for port, kind in (client.scheduler.address, "Scheduler"), (address, "Worker"), (worker["nanny"], "_Nanny"):
            assert port.startswith(f"tls://{cluster.HOST}:")
            assert client.sync(identity, port, client.security) == kind
            for stranger in (port.replace("tls", "tcp"), Security()), (port, other_key):
                with pytest.raises(OSError):
                    client.sync(identity, *stranger)
        assert dict(pool.run({0: partial(abs, -3)})) == {0: 3}


def test_the_slurm_recipe_overrides_each_of_dasks_limits_on_threads():
    recipe = (Path(__file__).parents[2] / "docs/runs.md").read_text()
    cpus, exported = re.search(r"job_cpu=(\d+)", recipe)[1], dict(re.findall(r"(\w+_THREADS)=(\d+)", recipe))
    limited = [name for name in dask.config.get("distributed.nanny.pre-spawn-environ") if name.endswith("_THREADS")]
    assert limited and exported == dict.fromkeys(limited, cpus)


@pytest.fixture
def local(tmp_path):
    """A scheduler with no workers yet. `scale` adds them, as threads of this process."""
    settings = {"edgewise.worker-timeout": "1500ms", "temporary-directory": str(tmp_path)}
    scheduler, worker = (
        {"cls": Scheduler, "options": QUIET | {"port": 0}},
        {"cls": Worker, "options": QUIET | {"nthreads": 1}},
    )
    with dask.config.set(settings), SpecCluster({}, scheduler, worker) as made:
        yield made


def scaled(local, count):
    local.scale(count)
    local.sync(local._correct_state)


def test_the_driver_stops_when_all_its_workers_are_gone(local):
    scaled(local, 1)
    with ThreadPoolExecutor(1) as driver, cluster.connect(local.scheduler_address) as pool:
        results = pool.run({number: partial(abs, number) for number in range(9)})
        assert next(results) == (0, 0)
        scaled(local, 0)
        with pytest.raises(EdgewiseError, match=r"All the workers are gone.*1\.5 seconds.*repeat the command"):
            driver.submit(list, results).result(timeout=30)


def test_it_waits_longer_for_the_first_worker_and_goes_on_with_a_replacement(local):
    late = threading.Timer(3.5, scaled, (local, 1))
    late.start()
    with cluster.connect(local.scheduler_address) as pool:
        results = pool.run({number: partial(abs, number) for number in range(9)})
        found = [next(results)]
        late.join()
        scaled(local, 0)
        scaled(local, 1)
        assert dict([*found, *results]) == {number: number for number in range(9)}


def test_the_driver_stops_when_the_scheduler_goes(local):
    local.scheduler_comm.timeout = 0.5  # or the cluster, as it closes, looks for its scheduler for 30 seconds
    with cluster.connect(local.scheduler_address) as pool:
        closing = threading.Timer(0.3, local.sync, (local.scheduler.close,))
        closing.start()
        with pytest.raises(EdgewiseError, match="The scheduler went away"):
            list(pool.run({0: partial(abs, 0)}))
        closing.join()


def test_the_timeout_is_read_from_the_environment_and_checked():
    def with_variable(value):
        with dask.config.set(dask.config.collect_env({"DASK_EDGEWISE__WORKER_TIMEOUT": value})):
            return cluster.DaskPool(None)

    assert with_variable("30m")._timeout == 1800
    with pytest.raises(EdgewiseError, match="is a time, such as 90s or 30m, not 'soon'"):
        with_variable("soon")
