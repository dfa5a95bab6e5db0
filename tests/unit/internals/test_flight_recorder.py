import json

import pytest
import torch

from rankwise.internals import flight_recorder


@pytest.mark.parametrize("takes_a_backend", [False, True], ids=["2.13", "2.16"])
def test_every_flight_recorder_is_read_under_nccl(monkeypatch, takes_a_backend):
    def dump(name):
        return json.dumps({"entries": [{"profiling_name": name, "time_created_ns": 1, "record_id": 0}]})

    recorders = (lambda backend="gloo": dump(backend)) if takes_a_backend else (lambda: dump("gloo"))
    monkeypatch.setattr(torch._C._distributed_c10d, "_dump_fr_trace_json", recorders)
    monkeypatch.setattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", lambda: dump("legacy"), raising=False)
    monkeypatch.setattr(torch, "__version__", "2.16.0" if takes_a_backend else "2.13.0")
    read = {entry["profiling_name"] for entry in flight_recorder._entries("nccl")}
    assert read >= {"gloo", "legacy", *(["nccl2"] if takes_a_backend else [])}


@pytest.mark.parametrize(
    ("states", "pending", "last"),
    [
        ([("completed", False)], [1], None),
        ([("completed", True)], [], 1),
        ([("completed", False), ("scheduled", False)], [2], 1),
    ],
    ids=["still connecting", "retired", "ahead of the watchdog"],
)
def test_a_collective_that_waits_for_nccl_to_connect_is_open(monkeypatch, states, pending, last):
    def name(number):
        return f"all_reduce (#{number} on the default group)"

    alike = {"profiling_name": "nccl:all_reduce", "process_group": ["0", "default_pg"], "input_sizes": []}
    alike |= {"is_p2p": False, "time_created_ns": 1, "overflowed": False}
    entries = [
        alike | {"collective_seq_id": number, "state": state, "retired": retired}
        for number, (state, retired) in enumerate(states, 1)
    ]
    monkeypatch.setattr(flight_recorder, "_entries", lambda backend: entries)
    assert flight_recorder.read_comm_state("nccl")[:2] == (tuple(map(name, pending)), last and name(last))
