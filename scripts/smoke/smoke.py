"""Uses an installed package for a moment. With the argument `torch`, that front too."""

import sys
from importlib import metadata
from pathlib import Path

import numpy as np

import surefoot

folder = Path(surefoot.__file__).parent
assert "site-packages" in folder.parts, f"{folder} is not an installed copy"
assert metadata.version("surefoot") == surefoot.__version__
files = {file.name for file in metadata.files("surefoot") or []}
assert {"LICENSE-APACHE", "LICENSE-MIT", "py.typed", "__init__.pyi"} <= files, files

result = surefoot.minimize(lambda x: np.sum((x - 3) ** 2), [0.0, 0.0], bounds=[(0, 1), (0, 9)])
assert result.success
np.testing.assert_allclose(result.x, [1, 3], atol=1e-5)
matrix = np.arange(6.0).reshape(2, 3)
np.testing.assert_array_equal(surefoot.linalg.matmul(matrix, matrix.T), matrix @ matrix.T)

if "torch" in sys.argv[1:]:
    import torch

    import surefoot.torch as optim

    weight = torch.zeros(2, requires_grad=True)
    optimizer = optim.AdamW([weight], lr=0.5, guard=surefoot.Guard(max_norm=1.0))
    weight.grad = torch.tensor([3.0, -4.0])
    optimizer.step()
    assert optimizer.last_step.grad_norm == 5
    torch.testing.assert_close(weight.detach(), torch.tensor([-0.5, 0.5]))

print("surefoot", surefoot.__version__, *sys.argv[1:], "works:", surefoot.info())
