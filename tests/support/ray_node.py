"""One Ray node on loopback, as a script: `ray_node.py FOLDER GPUS [HEAD]`. It prints the cluster's address.

`ray start --head` would not do. Even with the dashboard and usage statistics off, it starts the dashboard's process,
which asks the clouds' metadata addresses where it is running.
"""

import os
import signal
import sys


def main(folder, gpus, head=None):
    # Read on import. The first keeps Ray on loopback, where it would look for an outward address.
    os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    assert Node.start_api_server
    Node.start_api_server = lambda *arguments, **options: None
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300, "health_check_failure_threshold": 3}
    settings = RayParams(
        node_ip_address="127.0.0.1",
        gcs_address=head,
        num_cpus=0,  # Ray starts an idle Python for each, and the tuner's actors ask for none.
        num_gpus=int(gpus),
        resources={"TPU": 0},  # On finding one, Ray would ask a metadata address about it.
        object_store_memory=80 << 20,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        dashboard_agent_listen_port=0,
        min_worker_port=0,
        max_worker_port=0,
        temp_dir=folder,
        _system_config=None if head else quick,
    )
    # The reaper ends the node if this process is killed.
    print(Node(settings, head=head is None, spawn_reaper=True).gcs_address, flush=True)
    sys.stdin.read()
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
