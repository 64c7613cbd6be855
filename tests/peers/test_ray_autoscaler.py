"""Ray's real autoscalers on a pool of three hosts, with the cluster file of examples/."""

import signal

import pytest
from agents import until
from peers.programs import CHECKOUT
from peers.ray_cluster import GCS_TIMERS, HEAD, Ray, family, is_alive, send
from peers.test_ray import WORK, starts

from nodevet.api.leases import Leases
from nodevet.runtime.files import write_atomically

pytestmark = pytest.mark.timeout(480)
HURRY = {"AUTOSCALER_UPDATE_INTERVAL_S": "1", "AUTOSCALER_HEARTBEAT_TIMEOUT_S": "10", **GCS_TIMERS}


@pytest.mark.parametrize("version", [2, 1])
def test_scale_up_replace_the_sick_and_the_frozen_and_scale_down(lite_hub, new_agent, tmp_path, version):
    hub, text = lite_hub.start(), (CHECKOUT / "examples/ray-cluster.yaml").read_text()
    changes = {"/run/nodevet/hub.sock": str(hub.socket), "{CPU: 96, GPU: 8}": "{CPU: 1}"}
    for old, new in (changes | {"join_within: 5m": f"head_ip: {HEAD}"}).items():
        assert old in text
        text = text.replace(old, new)
    config = tmp_path / "cluster.yaml"
    write_atomically(config, text.encode())
    agents = {n: hub.enrol(new_agent(), f"gpu{n:03}").start() for n in (1, 2, 3)}
    agents[1].client.report("it was bad from the start")

    def leases():
        return hub.client.get("leases", Leases, pool="training").leases

    def head():
        env = HURRY | {"RAY_enable_autoscaler_v2": str(version - 1), "RAY_CLOUD_INSTANCE_ID": "head"}
        ray.head(f"--autoscaling-config={config}", env=env | {"RAY_NODE_TYPE_NAME": "head"})

    def monitor():
        logs = "".join(log.read_text() for log in sorted(ray.folder.glob("ray/session_latest/logs/monitor.*")))
        return "\n".join(line for line in logs.splitlines() if "Dropping the empty legacy field" not in line)

    def has_ended():
        return ray.do("ray.wait([result], timeout=0.1)[0]")

    with Ray() as ray:
        try:
            # With --config, a host comes back after three passes, 30 s apart: as long as this test waits for it.
            options = "--pool", "training", "--drain-deadline", "1s", "--every", "1s", "--recover-after", "1"
            env = {"RAY_gcs_rpc_server_reconnect_timeout_s": "5"}
            hosts = {n: ray.supervise(n, *options, "--config", agents[n].config, args=(), env=env) for n in agents}
            head()
            task, finish = tmp_path / "task", tmp_path / "finish"
            ray.do(WORK)
            ray.do(f'result = task.options(max_retries=1).remote("{task}", "{finish}")\n0')
            starts(task, 1)
            assert ray.hosts() == [2]
            assert version == 2 or "starting-ray" in monitor()

            agents[2].client.report("fan rattles")
            starts(task, 2)
            assert ray.hosts() == [3]
            [drained] = ray.nodes(alive=False)
            assert drained["DeathReasonMessage"].endswith("fan rattles")
            agents[1].client.clear(all=True)

            hub.stop(signal.SIGKILL)
            until(lambda: "the workers stay as they are" in monitor(), "the autoscaler to miss the hub")
            hub.start()
            assert [lease.host for lease in leases()] == ["gpu003"]

            send(signal.SIGSTOP, frozen := family(hosts[3].inner)[2:])
            until(lambda: not any(map(is_alive, frozen)), "the frozen worker to be killed", 90)
            until(lambda: len(task.read_text().split()) == 3 or has_ended(), "the task's third start", 90)
            finish.touch()
            assert ray.do("ray.get(result, timeout=60)") == "finished"  # the freeze is charged, so the drain was not
            assert len(task.read_text().split()) == 3

            ray.do("ray.autoscaler.sdk.request_resources(num_cpus=3)")
            until(lambda: ray.hosts() == [1, 3] and "free hosts of" in monitor(), "the pool to run out", 90)
            if version == 2:
                until(lambda: [lease.phase for lease in leases()] == ["joined"] * 2, "the hub to know")
                before = [lease.id for lease in leases()]
                ray.kill_head()
                head()
                ray.do("ray.autoscaler.sdk.request_resources(num_cpus=2)")
                until(lambda: ray.hosts() == [1, 3], "the workers to find the new head", 120)
                assert [lease.id for lease in leases()] == before
            # Only now, or Ray may let a new worker go before work reaches it. It reads the file in each round.
            write_atomically(config, text.replace("minutes: 5", "minutes: 0.1").encode())
            ray.do("ray.autoscaler.sdk.request_resources(num_cpus=0)")
            until(lambda: not leases() and not ray.hosts(), "the idle workers to go", 90)
            until(lambda: all(len(family(host.inner)) == 1 for host in hosts.values()), "their processes to go")
        finally:
            workers = [ray.log(f"worker{n}")[-3000:] for n in agents]
            print(ray.retries(), *workers, monitor()[-6000:], hub.cli("history").stdout, sep="\n")
