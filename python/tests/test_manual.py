"""The Python code in the README and the manual runs."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

MODEL = """
import torch, surefoot.torch
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 3))
inputs, steps, factor = torch.ones(2, 4), 10, 0.5
loss = model(inputs).sum()

def closure():
    model.zero_grad()
    (loss := model(inputs).square().sum()).backward()
    return loss
"""

# Each page, with the code that defines what its blocks take for granted.
PAGES = {
    "README.md": "",
    "docs/checkpoints.md": MODEL,
    "docs/kfac.md": MODEL,
    "docs/minimisation.md": MODEL,
    "docs/muon.md": MODEL,
    "docs/precision.md": "",
    "docs/pytorch.md": MODEL,
}


# The loss above is older than K-FAC's hooks.
@pytest.mark.filterwarnings("ignore:KFAC has seen no call")
@pytest.mark.parametrize("page", PAGES)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = (ROOT / page).read_text(encoding="utf-8"), {}
    blocks = list(re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    assert blocks
    exec(PAGES[page], names)
    for block in blocks:
        if "update_hessian" in block[1]:
            exec("opt = surefoot.torch.Sophia(model.parameters())", names)
        # At its own line, so that a traceback points into the page.
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, ROOT / page, "exec"), names)
