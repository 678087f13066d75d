"""The Python in the README and the manual runs."""

import re
from pathlib import Path

import pytest
import torch
from support import DEVICE, randn

import fusechain as fc

ROOT = Path(__file__).parent.parent
BLOCKS = {
    path.name: found
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (found := re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("page", BLOCKS)
def test_examples(page, kernels):
    names = {"torch": torch, "F": torch.nn.functional, "fc": fc, "randn": randn, "device": DEVICE}
    for block in BLOCKS[page]:
        exec(block, names)
    assert kernels
