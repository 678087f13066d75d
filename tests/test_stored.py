"""Chains that the first release wrote into exported programs, in `chains_v1.json`, still load and run."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, E4M3, assert_agrees, eager, randn, tensors

import fusechain as fc
from fusechain.graph import stored
from fusechain.graph.nodes import REDUCERS, STEPS

STORED = json.loads((Path(__file__).parent / "chains_v1.json").read_text())

# Between them, they have every kind of node.
FUNCTIONS = {
    "views": lambda x, w, i: torch.cat([x[:, 32:], -x[:, :32]], -1).view(-1, 4, 16).transpose(1, 2).contiguous() * 2,
    "look-up": lambda x, w, i: x[i].detach() * w + torch.arange(64, device=x.device) + torch.tensor(2.0),
    "reductions": lambda x, w, i: (x.softmax(-1), *x.max(-1), x.amin(-1), F.layer_norm(x, (64,), w)),
    "activations": lambda x, w, i: (F.gelu(x) * F.silu(x).clamp(-0.5, 0.5), x.to(E4M3)),
    "quantised": lambda x, w, i: tensors(fc.quantize(x, fc.MXFP8))[0].float(),
}


def operands():
    return randn(5, 64), randn(64), torch.tensor([4, 0, 0, 2, 1], device=DEVICE)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_stored_chain_gives_its_functions_results(kernels, name):
    args, entry = operands(), STORED["chains"][name]
    results = torch.ops.fusechain.run(json.dumps(entry["chain"]), list(args), entry["sizes"], entry["floats"])
    assert_agrees(results, eager(FUNCTIONS[name], *args))
    assert len(kernels) == 1


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_stored_chain_is_written_back_whole(name):
    chain = stored.loads(json.dumps(STORED["chains"][name]["chain"]))
    again = stored.loads(stored.dumps(chain))
    assert [node.key for node in again.nodes()] == [node.key for node in chain.nodes()]


def test_every_stored_name_is_still_known():
    assert set(STORED["steps"]) <= {*STEPS, *REDUCERS, *stored.KINDS}
