"""Link profiles: reading them, and measuring them over gloo."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from sp_attn import Link, Links
from sp_attn.bench.link_profile import fit_link
from tests.launching import python, torchrun

ON_CPU = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
PROFILE = {
    "version": 1,
    "ranks_per_node": 4,
    "intra": {"latency": 1e-5, "bandwidth": 2e11},
    "inter": {"latency": 0, "bandwidth": 12_500_000_000},
}


def saved(tmp_path, content):
    path = tmp_path / "links.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_load_reads_a_profile_as_editors_save_it(tmp_path, encoding):
    text = json.dumps(PROFILE | {"notes": ["Zürich"]}, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    assert Links.load(str(saved(tmp_path, text.encode(encoding)))) == Links(Link(1e-5, 2e11), Link(0, 12.5e9), 4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "cannot read a link profile"),
        (b'{"version": 1,', "cannot read a link profile"),
        ([PROFILE], "the top level must be a JSON object"),
        ({}, "version is missing"),
        ({"version": 2}, "version is 2.*upgrade"),
        (PROFILE | {"version": "1"}, "version must be the integer 1"),
        (PROFILE | {"intra": 3e11}, "intra must be a JSON object"),
        (PROFILE | {"inter": {"latency": 0, "bandwith": 1e9}}, r"inter\.bandwidth is missing"),
        (PROFILE | {"inter": {"latency": 0, "bandwidth": "45 GB/s"}}, r"inter\.bandwidth must be .* bytes per second"),
        (PROFILE | {"inter": {"latency": 0, "bandwidth": 0}}, r"inter\.bandwidth must be a positive"),
        (PROFILE | {"intra": {"latency": float("nan"), "bandwidth": 1e9}}, r"intra\.latency must be"),
        (PROFILE | {"intra": {"latency": True, "bandwidth": 1e9}}, r"intra\.latency must be"),
        (PROFILE | {"ranks_per_node": 0}, "ranks_per_node must be"),
        ({key: PROFILE[key] for key in ("version", "intra", "inter")}, "ranks_per_node is missing"),
    ],
)
def test_a_bad_profile_names_the_file_and_key(tmp_path, content, message):
    with pytest.raises(ValueError, match=rf"links\.json: {message}"):
        Links.load(saved(tmp_path, content))


def test_a_missing_profile_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"absent\.json: cannot read"):
        Links.load(tmp_path / "absent.json")


def test_the_fit_recovers_a_link_from_two_messages():
    link = fit_link(100_000, 20e-6 + 2e-6, 50_000_000, 20e-6 + 1e-3)
    assert (link.latency, link.bandwidth) == pytest.approx((20e-6, 50e9))


def test_one_node_keeps_the_default_between_nodes_and_says_so(tmp_path):
    path = tmp_path / "links.json"
    run = torchrun(2, "-m", "sp_attn.bench", "--measure-links", path, "--rounds", 1, timeout=120, env=ON_CPU)
    assert run.returncode == 0, run.stdout
    links, profile = Links.load(path), json.loads(path.read_text())
    assert (links.ranks_per_node, links.inter) == (2, Links().inter)
    assert links.intra != Links().intra
    assert (profile["intra"]["measured"], profile["inter"]["measured"]) == (True, False)
    assert profile["representative"] is False
    for text in (run.stdout, " ".join(profile["notes"])):
        assert "not representative" in text
        assert "inter is the default" in text


# The benchmark, on a clock that only messages advance: 1 ms + 4 GB/s inside a node, 3 ms + 1 GB/s between nodes.
ON_KNOWN_LINKS = """
import os, types
import torch.distributed as dist
from sp_attn.bench import cli, timing

now, all_to_all = 0.0, dist.all_to_all_single

def charged(received, sent, receive_splits, send_splits):
    global now
    all_to_all(received, sent, receive_splits, send_splits)
    me = dist.get_rank()
    assert send_splits[me] == 0
    (remote,) = {peer // 2 != me // 2 for peer, length in enumerate(send_splits) if length}
    now += 3e-3 + sent.nbytes / 1e9 if remote else 1e-3 + sent.nbytes / 4e9

dist.all_to_all_single = charged
timing.time, timing.SAMPLE_SECONDS = types.SimpleNamespace(perf_counter=lambda: now), 0.01
raise SystemExit(cli.main())
"""


def test_two_nodes_measure_each_link_apart(tmp_path):
    script = tmp_path / "known_links.py"
    script.write_text(ON_KNOWN_LINKS)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]

    def agent(node):
        return python(
            *("-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}", "--nproc-per-node=2"),
            *("--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"),
            *(script, "--measure-links", tmp_path / f"node{node}.json", "--rounds", 1),
            timeout=120,
            env=ON_CPU | {"PYTHONPATH": os.pathsep.join([".", os.environ.get("PYTHONPATH", "")])},
        )

    with ThreadPoolExecutor(2) as pool:
        for run in pool.map(agent, range(2)):
            assert run.returncode == 0, run.stdout
    links = Links.load(tmp_path / "node0.json")
    assert links.ranks_per_node == 2
    assert (links.intra.latency, links.intra.bandwidth) == pytest.approx((1e-3, 4e9))
    assert (links.inter.latency, links.inter.bandwidth) == pytest.approx((3e-3, 1e9))
    assert not (tmp_path / "node1.json").exists()
