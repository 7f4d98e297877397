"""The scripts in launch/: two real torchrun agents on loopback, and Slurm through stand-ins for its commands."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.launching import ON_CPU, ROOT, free_ports, run

SETTINGS = ("SLURM_", "MASTER_", "NODE", "RANKS", "LAUNCH_DIR", "NCCL_")
CLEAN = {name: value for name, value in ON_CPU.items() if not name.startswith(SETTINGS)}
ALLOCATION = {"SLURM_JOB_NODELIST": "gpu[07-08]", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "123456"}
STAND_INS = {
    "scontrol": """[ "$*" = "show hostnames gpu[07-08]" ] && printf 'gpu07\\ngpu08\\n'""",
    "srun": """
        while [[ $1 == --* ]]; do
          [[ $1 == --ntasks=* ]] && tasks=${1#*=}
          shift
        done
        for ((node = 0; node < tasks; node++)); do
          SLURM_NODEID=$node "$@" & started+=($!)
        done
        for task in "${started[@]}"; do wait "$task" || status=$?; done
        exit "${status:-0}"
    """,
    "python": """line=$(printf '%s|' "$@"); echo "$line"; [[ $line != *"--node-rank|${FAILING_NODE:-none}|"* ]]""",
}


def test_two_nodes_on_loopback_run_the_benchmark(tmp_path):
    (port,), results = free_ports(1), tmp_path / "with a space.json"
    cluster = {"NODES": "2", "RANKS": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    benchmark = "-m", "sp_attn.bench", "--tokens", 64, "--rounds", 1, "--strategies", "ring", "--json", results

    def node(number):
        env = CLEAN | cluster | {"NODE_RANK": str(number), "PYTHON": sys.executable}
        return run("launch/several_nodes.sh", *benchmark, timeout=180, env=env)

    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(node, range(2)):
            assert result.returncode == 0, result.stdout[-8000:]
    document = json.loads(results.read_text())
    assert document["world_size"] == 2
    assert [row["status"] for row in document["results"][0]["rows"]] == ["ok"]


@pytest.fixture
def sbatch(tmp_path):
    """Like sbatch, it runs a copy of the script in the submitting folder. Python prints its arguments."""
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    copy = shutil.copy(ROOT / "launch/slurm.sh", tmp_path / "slurm_script")
    env = CLEAN | ALLOCATION | {"PATH": f"{tmp_path}:{CLEAN['PATH']}", "PYTHON": str(tmp_path / "python")}
    return lambda *arguments, **settings: run(copy, *arguments, timeout=30, env=env | settings)


def test_slurm_starts_one_agent_on_each_node(sbatch):
    result = sbatch("train.py", "--name", "two $words")
    assert result.returncode == 0, result.stdout
    assert sorted(result.stdout.splitlines()) == [
        f"-m|torch.distributed.run|--nnodes|2|--node-rank|{node}|--master-addr|gpu07|--master-port|23456|"
        "--nproc-per-node|gpu|train.py|--name|two $words|"
        for node in (0, 1)
    ]


def test_slurm_fails_with_a_node_or_without_the_node_script(sbatch, tmp_path):
    assert sbatch("train.py", FAILING_NODE="1").returncode == 1
    assert "set LAUNCH_DIR" in sbatch("train.py", LAUNCH_DIR=str(tmp_path)).stdout


def test_slurm_asks_for_whole_nodes_with_their_memory():
    header = (ROOT / "launch/slurm.sh").read_text().partition("\nset ")[0]  # sbatch reads up to the first command
    assert {"#SBATCH --exclusive", "#SBATCH --mem=0"} <= set(header.splitlines())


@pytest.mark.parametrize("script", ["one_node.sh", "several_nodes.sh"])
@pytest.mark.parametrize(("settings", "expected"), [({}, "1"), ({"NCCL_LAUNCH_ORDER_IMPLICIT": "0"}, "0")])
def test_nccl_orders_its_communicators_unless_told_otherwise(tmp_path, script, settings, expected):
    python = tmp_path / "python"
    python.write_text("#!/usr/bin/env bash\necho $NCCL_LAUNCH_ORDER_IMPLICIT\n")
    python.chmod(0o755)
    cluster = {"MASTER_ADDR": "127.0.0.1", "NODES": "1", "NODE_RANK": "0", "PYTHON": str(python)}
    assert run(f"launch/{script}", "train.py", timeout=30, env=CLEAN | cluster | settings).stdout.strip() == expected


@pytest.mark.parametrize(
    ("command", "settings", "message"),
    [
        ("one_node.sh", {}, "usage:"),
        ("slurm.sh train.py", {}, "usage: sbatch"),
        ("several_nodes.sh", {}, "name a script"),
        ("several_nodes.sh train.py", {"NODES": "2", "NODE_RANK": "0"}, "set MASTER_ADDR"),
        ("several_nodes.sh train.py", {"MASTER_ADDR": "127.0.0.1", "NODE_RANK": "0"}, "set NODES"),
        ("several_nodes.sh train.py", {"MASTER_ADDR": "127.0.0.1", "NODES": "2", "NODE_RANK": "2"}, "from 0 to 1"),
    ],
)
def test_a_missing_setting_is_named(command, settings, message):
    result = run(*f"launch/{command}".split(), timeout=30, env=CLEAN | settings)
    assert result.returncode == 2 and message in result.stdout
