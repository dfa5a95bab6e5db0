import copy

import torch
from torch import nn

from rankwise.audit.agent.parameters import Parameters


def discovered(modules, optimized):
    parameters = Parameters()
    parameters.discover([part for module in modules for part in module.modules()], list(optimized))
    return parameters


def test_models_get_their_plain_names_and_other_modules_their_class_s():
    first, second = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
    modules = [copy.deepcopy(first), nn.DataParallel(first), second, nn.Tanh()]
    parameters = discovered(modules, [first.weight, second.weight])
    assert [each.names for each in parameters.all] == [("weight",), ("model2.weight",), ("<Linear>.weight",)]


def test_masters_are_matched_by_their_values_and_then_by_their_order():
    model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.LayerNorm(4)).bfloat16()
    masters = [parameter.detach().float() for parameter in model.parameters()]
    stray = torch.ones(3)
    parameters = discovered([model], [stray, *masters])
    assert [id(each.master) for each in parameters.all] == list(map(id, masters))
    assert id(stray) not in parameters.by_id


def test_main_param_outranks_the_order():
    model = nn.Sequential(nn.LayerNorm(4, bias=False), nn.LayerNorm(4, bias=False)).bfloat16()
    for parameter in model.parameters():
        parameter.main_param = parameter.detach().float()
    parameters = discovered([model], [model[1].weight.main_param, model[0].weight.main_param])
    assert all(each.master is each.tensor.main_param for each in parameters.all)
