from dataclasses import replace

from rankwise.ranks.network import interface_towards, local_settings
from rankwise.ranks.protocol import RankConfig


def test_shared_gpus_overrule_infiniband_on_one_machine_and_use_one_way_of_sharing():
    config = RankConfig(1, 2, 1, 2, "nccl", 0, True, True, "", 1)
    assert (
        local_settings(config, {"NCCL_NET": "IB"}).items()
        >= {"NCCL_NET": "Socket", "NCCL_HOSTID": "rankwise-1"}.items()
    )
    assert local_settings(replace(config, one_machine=False), {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}) == {}


def test_gloo_takes_the_interface_that_leads_to_the_first_node():
    assert interface_towards("127.0.0.1", 9) == "lo"
