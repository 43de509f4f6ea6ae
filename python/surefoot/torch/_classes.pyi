from collections.abc import Iterable, Sequence
from math import inf
from typing import Literal

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from surefoot._guard import Guard
from surefoot.torch._kfac_hooks import KfacBase
from surefoot.torch._matrix_methods import KroneckerBase
from surefoot.torch._matrix_methods import SoapBase
from surefoot.torch._matrix_methods import StiefelBase
from surefoot.torch._muon import MuonBase
from surefoot.torch._muon import MuonRelative
from surefoot.torch._namesakes import AdagradBase
from surefoot.torch._namesakes import AdamBase
from surefoot.torch._namesakes import SgdBase
from surefoot.torch._namesakes import SparseAdamBase
from surefoot.torch._optimizer import Optimizer
from surefoot.torch._prodigy import ProdigyBase
from surefoot.torch._sophia import SophiaBase

__all__ = ["ASGD", "AdEMAMix", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "AdamWScheduleFree", "Adamax", "Adan", "KFAC", "Kron", "Lamb", "Lion", "MARS", "Muon", "NAdam", "NAdamW", "NorMuon", "Prodigy", "QHAdamW", "RAdam", "RMSprop", "Rprop", "SGD", "SOAP", "SOAPMuon", "Shampoo", "Sophia", "SparseAdam", "Stiefel"]

class SGD(SgdBase):
    """Stochastic gradient descent, with PyTorch's options and defaults.

    Args:
        lr: The learning rate.
        momentum: The share of the last direction that is kept. With 0 there is no state.
        dampening: The share of each gradient that is kept out of the momentum.
        weight_decay: An L2 penalty, added to the gradient.
        nesterov: Nesterov's form of momentum (Sutskever et al. 2013).

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "sgd"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.001, momentum: float = 0.0, dampening: float = 0.0, weight_decay: float | Tensor = 0.0, nesterov: bool = False, *, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Adam(AdamBase):
    """Adam (Kingma and Ba 2015), with PyTorch's options and defaults.

    Args:
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: An L2 penalty, added to the gradient unless it is decoupled.
        amsgrad: Divides by the largest second moment so far, at the cost of a third slot.
        decoupled_weight_decay: Shrinks the weight directly, as `AdamW` does.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "adam"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.001, betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999), eps: float = 1e-08, weight_decay: float | Tensor = 0.0, amsgrad: bool = False, *, decoupled_weight_decay: bool = False, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter 2019), with PyTorch's options and
    defaults.

    Args:
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: Each step shrinks the weight by this times the learning rate.
        amsgrad: Divides by the largest second moment so far, at the cost of a third slot.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "adamw"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.001, betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999), eps: float = 1e-08, weight_decay: float | Tensor = 0.01, amsgrad: bool = False, *, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Adamax(Optimizer):
    """Adamax, with PyTorch's options and defaults.

    Args:
        lr: The learning rate.
        betas: The decay rates of the gradient's average and of its largest magnitude.
        eps: Added to the gradient's magnitude.
        weight_decay: An L2 penalty, added to the gradient.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "adamax"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.002, betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999), eps: float = 1e-08, weight_decay: float | Tensor = 0.0, foreach: bool | None = None, *, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class NAdam(Optimizer):
    """Adam with Nesterov momentum, with PyTorch's options and defaults.

    Args:
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: An L2 penalty, added to the gradient unless it is decoupled.
        momentum_decay: How fast the momentum rises from half of `beta1` to all of it.
        decoupled_weight_decay: Shrinks the weight directly, as `AdamW` does.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "nadam"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.002, betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999), eps: float = 1e-08, weight_decay: float | Tensor = 0.0, momentum_decay: float = 0.004, decoupled_weight_decay: bool = False, *, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class NAdamW(Optimizer):
    """AdamW with Nesterov momentum. Unlike `NAdam`, it has no momentum schedule.

    Args:
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: Each step shrinks the weight by this times the learning rate.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "nadamw"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.001, betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999), eps: float = 1e-08, weight_decay: float | Tensor = 0.01, *, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class RAdam(Optimizer):
    """Rectified Adam, which needs no warm-up, with PyTorch's options and defaults.

    Args:
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: An L2 penalty, added to the gradient unless it is decoupled.
        decoupled_weight_decay: Shrinks the weight directly, as `AdamW` does.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "radam"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.001, betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999), eps: float = 1e-08, weight_decay: float | Tensor = 0.0, decoupled_weight_decay: bool = False, *, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class QHAdamW(Optimizer):
    """AdamW that mixes the plain gradient into both averages. With the default `nus` it is AdamW.

    Args:
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient and of its square.
        nus: The share of each average in its mix with the gradient. The paper suggests `(0.7,
            1.0)`.
        eps: Added to the denominator.
        weight_decay: Each step shrinks the weight by this times the learning rate.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "qhadamw"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.001, betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999), nus: tuple[float, float] = (1.0, 1.0), eps: float = 1e-08, weight_decay: float | Tensor = 0.0, *, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class RMSprop(Optimizer):
    """RMSprop, with PyTorch's options and defaults.

    Args:
        lr: The learning rate.
        alpha: The decay rate of the average of the squared gradient.
        eps: Added to the denominator.
        weight_decay: An L2 penalty, added to the gradient.
        momentum: The share of the last direction that is kept. More than 0 costs a slot.
        centered: Divides by the gradient's standard deviation, at the cost of a slot.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "rmsprop"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.01, alpha: float = 0.99, eps: float = 1e-08, weight_decay: float | Tensor = 0.0, momentum: float = 0.0, centered: bool = False, capturable: bool = False, foreach: bool | None = None, maximize: bool = False, differentiable: bool = False, *, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, fused: bool | None = None) -> None: ...

class Adagrad(AdagradBase):
    """Adagrad, with PyTorch's options and defaults.

    Args:
        lr: The learning rate.
        lr_decay: Divides the learning rate by 1 plus this times the steps taken.
        weight_decay: An L2 penalty, added to the gradient.
        initial_accumulator_value: Where the sum of squared gradients starts.
        eps: Added to the denominator.

    As in PyTorch, a parameter that may train has its state from the start.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "adagrad"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.01, lr_decay: float = 0.0, weight_decay: float | Tensor = 0.0, initial_accumulator_value: float = 0.0, eps: float = 1e-10, foreach: bool | None = None, *, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Adadelta(Optimizer):
    """Adadelta (Zeiler 2012), with PyTorch's options and defaults.

    Args:
        lr: The learning rate.
        rho: The decay rate of the averages of the squared gradient and the squared direction.
        eps: Added to both averages. It sets the size of the first steps.
        weight_decay: An L2 penalty, added to the gradient.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "adadelta"
    def __init__(self, params: ParamsT, lr: float | Tensor = 1.0, rho: float = 0.9, eps: float = 1e-06, weight_decay: float | Tensor = 0.0, foreach: bool | None = None, *, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class ASGD(Optimizer):
    """SGD with a falling rate and an average of the weights, with PyTorch's options and defaults.

    Args:
        lr: The first learning rate.
        lambd: How soon the rate falls. Each step also shrinks the weight by this times the
            rate.
        alpha: The power with which the rate falls.
        t0: The step after which averaging begins.
        weight_decay: An L2 penalty, added to the gradient.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "asgd"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.01, lambd: float = 0.0001, alpha: float = 0.75, t0: float = 1000000.0, weight_decay: float | Tensor = 0.0, foreach: bool | None = None, maximize: bool = False, differentiable: bool = False, capturable: bool = False, *, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, fused: bool | None = None) -> None: ...

class Rprop(Optimizer):
    """Rprop (Riedmiller and Braun 1993), with PyTorch's options and defaults. It needs gradients
    without noise.

    Args:
        lr: The step size that every element starts with. Changing it later has no effect.
        etas: What multiplies a step size when the gradient changes its sign, and when it keeps
            it.
        step_sizes: The least and the largest step size.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "rprop"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.01, etas: tuple[float, float] = (0.5, 1.2), step_sizes: tuple[float, float] = (1e-06, 50.0), *, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class SparseAdam(SparseAdamBase):
    """Adam on just the rows that a sparse gradient lists, with PyTorch's options and defaults. A
    dense gradient lists them all.

    Args:
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator, before its correction for bias.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "sparse_adam"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.001, betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999), eps: float = 1e-08, maximize: bool = False, *, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Lion(Optimizer):
    """Lion (Chen et al. 2023): the sign of a momentum. It wants a rate 3 to 10 times lower than
    AdamW's, and a decay that much higher.

    Args:
        lr: The learning rate.
        betas: The momentum's share in the direction, and its decay rate.
        weight_decay: Each step shrinks the weight by this times the learning rate.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "lion"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.0001, betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99), weight_decay: float | Tensor = 0.0, *, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Sophia(SophiaBase):
    """Sophia (Liu et al. 2024): momentum over `rho` times the Hessian's diagonal, clipped to 1.

    Call `update_hessian` about every 10 steps. Without a
    Hessian it can only follow the momentum's sign, so the 20th such step is refused.

    Args:
        lr: The learning rate, which is also the most that a step moves any weight.
        betas: The decay rates of the averages of the gradient and of the Hessian's diagonal.
        rho: Multiplies the Hessian. The larger it is, the fewer updates are clipped.
        eps: The least denominator.
        weight_decay: Each step shrinks the weight by this times the learning rate.

    Call `update_hessian` about every 10 steps. The 20th step without it is an error. This
    follows `pytorch_optimizer.SophiaH`, but divides by `rho` where that clips at `p`.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "sophia"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.0001, betas: tuple[float | Tensor, float | Tensor] = (0.965, 0.99), rho: float = 0.04, eps: float = 1e-15, weight_decay: float | Tensor = 0.0, *, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class MARS(Optimizer):
    """MARS-AdamW (Yuan et al. 2025): AdamW on gradients whose variance is reduced by the previous
    one. Vectors are treated like matrices.

    Args:
        lr: The learning rate.
        betas: The decay rates of the averages of the corrected gradient and of its square.
        gamma: The strength of the correction.
        eps: Added to the denominator.
        weight_decay: Each step shrinks the weight by this times the learning rate.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "mars"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.003, betas: tuple[float | Tensor, float | Tensor] = (0.95, 0.99), gamma: float = 0.025, eps: float = 1e-08, weight_decay: float | Tensor = 0.0, *, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Adan(Optimizer):
    """Adaptive Nesterov momentum (Xie et al. 2022), with Optax's options and defaults. Each beta
    is a decay rate: the paper's `1 - beta`.

    Args:
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient, of its change, and of the
            square.
        eps: Added to the denominator.
        eps_root: Added under the denominator's root.
        weight_decay: Each step shrinks the weight by this times the learning rate.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "adan"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.001, betas: tuple[float | Tensor, float | Tensor, float | Tensor] = (0.98, 0.92, 0.99), eps: float = 1e-08, eps_root: float = 1e-08, weight_decay: float | Tensor = 0.0, *, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class AdEMAMix(Optimizer):
    """AdamW that also remembers very old gradients (Pagliardini et al. 2024).

    Args:
        lr: The learning rate.
        betas: The decay rates of the fast average, of the square's, and of the slow one.
        alpha: The weight of the slow average.
        t_alpha_beta3: The steps over which `alpha` and the third beta warm up, usually the
            whole run.
        eps: Added to the denominator.
        weight_decay: Each step shrinks the weight by this times the learning rate.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "ademamix"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.001, betas: tuple[float | Tensor, float | Tensor, float | Tensor] = (0.9, 0.999, 0.9999), alpha: float = 5.0, t_alpha_beta3: int | None = None, eps: float = 1e-08, weight_decay: float | Tensor = 0.0, *, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class AdamWScheduleFree(Optimizer):
    """AdamW that averages its iterates in place of decaying its rate (Defazio et al. 2024).

    Call `eval` before you evaluate or ship the weights, and
    `train` before the next step.

    Args:
        lr: The learning rate, usually 1 to 10 times that of AdamW under a schedule.
        betas: The average's share in the point where gradients are taken, and the square's
            decay rate.
        eps: Added to the denominator.
        weight_decay: Each step shrinks the weight by this times the learning rate.
        warmup_steps: The steps over which the rate rises linearly.
        r: Step `t` enters the average in proportion to `t` to this power.
        weight_lr_power: And in proportion to the largest rate so far to this power.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "adamw_schedule_free"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.0025, betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999), eps: float = 1e-08, weight_decay: float | Tensor = 0.0, warmup_steps: int = 0, r: float = 0.0, weight_lr_power: float = 2.0, *, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Lamb(Optimizer):
    """Layer-wise adaptive moments (You et al. 2020), for very large batches, as in Optax.

    Args:
        lr: The learning rate: the length of a step over the length of the weight.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: The weight's share in the direction.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "lamb"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.001, betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999), eps: float = 1e-06, weight_decay: float | Tensor = 0.0, *, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Adafactor(Optimizer):
    """Adafactor, with PyTorch's options and defaults. A matrix's state is one row and one column.

    Args:
        lr: The largest step, relative to the weight's root mean square.
        beta2_decay: Step `t` enters the averages at the rate `t` to this power.
        eps: The least denominator, by default the epsilon of the arithmetic's dtype, and the
            least root mean square that a weight counts as having.
        d: The root mean square above which an update is scaled down.
        weight_decay: Each step shrinks the weight by this times the learning rate.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "adafactor"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.01, beta2_decay: float = -0.8, eps: tuple[float | None, float] = (None, 0.001), d: float = 1.0, weight_decay: float | Tensor = 0.0, *, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Prodigy(ProdigyBase):
    """Adam that finds its own learning rate (Mishchenko and Defazio 2023), with the options and
    defaults of the authors' `prodigyopt`. All groups share one estimate, `d`.

    Args:
        lr: Multiplies the estimate. Leave it at 1, or let a schedule lower it.
        betas: The decay rates of the averages of the gradient and of its square.
        beta3: The decay rate of the estimate's sums, by default the root of the second of
            `betas`.
        eps: Added to the denominator.
        weight_decay: Each step shrinks the weight by this times the estimated rate.
        decouple: If this is off, the decay is an L2 penalty that is added to the gradient.
        use_bias_correction: Applies Adam's bias corrections.
        safeguard_warmup: Keeps the low rates of a warm-up from inflating the estimate.
        d0: The first estimate, which must be too low.
        d_coef: Multiplies each new estimate. This is the option to tune, from about 0.5 to 2.
        growth_rate: The most that one step multiplies the estimate by, once it has left `d0`.
        slice_p: Estimates from one element in this many, which saves up to half of the state.

    Each group's `"d"` shows the estimate, so that the rate is `group["d"] * group["lr"]`.
    `fsdp_in_use` says that each rank of the job holds other slices of the parameters, as under
    `FullyShardedDataParallel`. It is not needed under `fully_shard` or DeepSpeed.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "prodigy"
    def __init__(self, params: ParamsT, lr: float | Tensor = 1.0, betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999), beta3: float | None = None, eps: float = 1e-08, weight_decay: float | Tensor = 0.0, decouple: bool = True, use_bias_correction: bool = False, safeguard_warmup: bool = False, d0: float = 1e-06, d_coef: float = 1.0, growth_rate: float | None = inf, fsdp_in_use: bool = False, slice_p: int = 1, *, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Muon(MuonBase):
    """Orthogonalised momentum for matrices and convolutions, and AdamW for vectors.

    Args:
        lr: The learning rate of the matrices.
        weight_decay: Each step shrinks a weight by this times its learning rate, under AdamW
            too.
        momentum: The decay rate of the average of the gradient.
        nesterov: Looks one step ahead in that average.
        ns_coefficients: Each iteration takes a singular value `s` to `a s + b s^3 + c s^5`.
        polar_express: Takes each iteration's coefficients from Polar Express (Amsel et al.
            2025) instead.
        eps: The least norm that a matrix is divided by.
        ns_steps: The number of iterations.
        ns_half: On a GPU, iterates in `f16` with sums in `f32`, which takes a fraction of the
            time.
        adjust_lr_fn: How the learning rate follows the shape: `original`, `match_rms_adamw` or
            `spectral_unclamped`.
        stack_axes: How many leading axes count separate matrices, such as experts.
        output_axis: Which of the remaining axes holds the outputs, from the end if negative.
            The others are flattened into the inputs.
        splits: Cuts the outputs of a fused weight into these lengths, each a matrix of its own.
        use_muon: If this is off, every tensor goes to AdamW.
        adamw_lr: AdamW's learning rate. Schedules scale it as they do `lr`.
        adamw_betas: AdamW's decay rates.
        adamw_eps: Added to AdamW's denominator.

    It takes the arguments of `torch.optim.Muon`. `for_model` sorts a model's parameters for you.
    Otherwise vectors, and groups with `use_muon=False`, go to AdamW, and everything decays.
    PyTorch's class iterates in `bfloat16`, so its steps differ from these by about 1.5%.

    In a group, AdamW's rate is `adamw_lr * lr / base_lr`, where `base_lr` is the `lr` that the
    group was made with. So any schedule reaches both parts, and you can edit `adamw_lr` too.

    - A group that is made with a tenth of the optimizer's `lr` gets a tenth of its `adamw_lr`.
    - If every group has its own `lr`, `adamw_lr` goes with the highest of those and the
      optimizer's. With `lr=0` it goes with 0.02, or with 3e-3 under `"match_rms_adamw"`.
    - If a group with `use_muon=False` is given its own `lr`, `betas` or `eps`, they are AdamW's.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "muon"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.001, weight_decay: float | Tensor = 0.1, momentum: float = 0.95, nesterov: bool = True, ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315), eps: float = 1e-07, ns_steps: int = 5, adjust_lr_fn: str | None = None, *, polar_express: bool = False, ns_half: bool = True, stack_axes: int = 0, output_axis: int = 0, splits: Sequence[int] | None = None, use_muon: bool = True, adamw_lr: float = 0.0003, adamw_betas: tuple[float, float] = (0.9, 0.95), adamw_eps: float = 1e-08, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class NorMuon(MuonRelative):
    """`Muon`, with each output's step divided by its running root mean square (Li et
    al. 2025). That takes one more number for each output.

    Args:
        lr: The learning rate of the matrices.
        weight_decay: Each step shrinks a weight by this times its learning rate, under AdamW
            too.
        momentum: The decay rate of the average of the gradient.
        nesterov: Looks one step ahead in that average.
        ns_coefficients: Each iteration takes a singular value `s` to `a s + b s^3 + c s^5`.
        polar_express: Takes each iteration's coefficients from Polar Express (Amsel et al.
            2025) instead.
        eps: The least norm that a matrix is divided by.
        ns_steps: The number of iterations.
        ns_half: On a GPU, iterates in `f16` with sums in `f32`, which takes a fraction of the
            time.
        adjust_lr_fn: How the learning rate follows the shape: `original`, `match_rms_adamw` or
            `spectral_unclamped`.
        stack_axes: How many leading axes count separate matrices, such as experts.
        output_axis: Which of the remaining axes holds the outputs, from the end if negative.
            The others are flattened into the inputs.
        splits: Cuts the outputs of a fused weight into these lengths, each a matrix of its own.
        use_muon: If this is off, every tensor goes to AdamW.
        adamw_lr: AdamW's learning rate. Schedules scale it as they do `lr`.
        adamw_betas: AdamW's decay rates.
        adamw_eps: Added to AdamW's denominator.
        beta2: The decay rate of each output's mean square.

    It has the conventions of `Muon`. `for_model` sorts a model's parameters for you.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "normuon"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.001, weight_decay: float | Tensor = 0.1, momentum: float = 0.95, nesterov: bool = True, ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315), eps: float = 1e-07, ns_steps: int = 5, adjust_lr_fn: str | None = None, *, polar_express: bool = False, ns_half: bool = True, stack_axes: int = 0, output_axis: int = 0, splits: Sequence[int] | None = None, use_muon: bool = True, adamw_lr: float = 0.0003, adamw_betas: tuple[float, float] = (0.9, 0.95), adamw_eps: float = 1e-08, beta2: float = 0.95, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class SOAPMuon(MuonRelative):
    """`Muon`, with the momentum first preconditioned as in `Soap`. It
    needs fewer steps than Muon, and more time for each.

    Args:
        lr: The learning rate of the matrices.
        weight_decay: Each step shrinks a weight by this times its learning rate, under AdamW
            too.
        momentum: The decay rate of the average of the gradient.
        nesterov: Looks one step ahead in that average.
        ns_coefficients: Each iteration takes a singular value `s` to `a s + b s^3 + c s^5`.
        polar_express: Takes each iteration's coefficients from Polar Express (Amsel et al.
            2025) instead.
        eps: The least norm that a matrix is divided by.
        ns_steps: The number of iterations.
        ns_half: On a GPU, iterates in `f16` with sums in `f32`, which takes a fraction of the
            time.
        adjust_lr_fn: How the learning rate follows the shape: `original`, `match_rms_adamw` or
            `spectral_unclamped`.
        stack_axes: How many leading axes count separate matrices, such as experts.
        output_axis: Which of the remaining axes holds the outputs, from the end if negative.
            The others are flattened into the inputs.
        splits: Cuts the outputs of a fused weight into these lengths, each a matrix of its own.
        use_muon: If this is off, every tensor goes to AdamW.
        adamw_lr: AdamW's learning rate. Schedules scale it as they do `lr`.
        adamw_betas: AdamW's decay rates.
        adamw_eps: Added to AdamW's denominator.
        beta2: The decay rate of the covariances, and of the rotated momentum's square.
        soap_eps: Added to the root of that square.
        precondition_frequency: The number of steps from one refresh of the bases to the next.
        max_precondition_dim: A longer side is not rotated. Under `None`, the limit is 8 times
            the other side, but from 256 to 10,000, so that the cost follows the weight's size.
        block_size: Cuts the rotated sides into blocks of at most this length.

    It has the conventions of `Muon`. `for_model` sorts a model's parameters for you.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "soap_muon"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.001, weight_decay: float | Tensor = 0.1, momentum: float = 0.9, nesterov: bool = True, ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315), eps: float = 1e-07, ns_steps: int = 5, adjust_lr_fn: str | None = None, *, polar_express: bool = False, ns_half: bool = True, stack_axes: int = 0, output_axis: int = 0, splits: Sequence[int] | None = None, use_muon: bool = True, adamw_lr: float = 0.0003, adamw_betas: tuple[float, float] = (0.9, 0.95), adamw_eps: float = 1e-08, beta2: float = 0.9, soap_eps: float = 1e-08, precondition_frequency: int = 5, max_precondition_dim: int | None = None, block_size: int | None = None, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class SOAP(SoapBase):
    """Adam in a basis that follows the gradient's covariance along each axis. A parameter's first
    step only finds that basis, and leaves the weight as it is.

    As in the authors' code, the decay follows the update. A tensor without factors gets Adam.
    Where the first gradient is not square, part of the first basis is arbitrary, so two correct
    implementations soon part ways.

    Args:
        lr: The learning rate.
        betas: The decay rates of the averages of the rotated gradient and of its square.
        shampoo_beta: The decay rate of the covariances, by default the second of `betas`.
        eps: Added to the denominator.
        weight_decay: Each step shrinks the weight by this times the learning rate.
        precondition_frequency: The number of steps from one refresh of the bases to the next.
        precondition_warmup: Each of this many first steps has a refresh.
        max_precondition_dim: A longer axis is not rotated. Under `None`, the limit is 8 times
            the other axes together, but from 256 to 10,000, so that the cost follows the
            weight's size.
        block_size: Cuts the rotated axes into blocks of at most this length.
        merge_dims: Merges a tensor's short axes, other than the first.
        precondition_1d: Rotates vectors too.
        splits: Cuts the outputs of a fused weight into these lengths, each a matrix of its own.
        output_axis: The axis that `splits` cuts: 0, or 1 in a matrix that is stored with its
            inputs first.
        estimator: How the covariances are estimated: `shampoo`, or `kl` for KL-SOAP, which
            takes longer.

    `for_model` sorts a model's parameters for you.

    The options that fix the layout of the state, such as `block_size`, cannot change in mid-run.
    Gradients are clamped to where their squares add up to a finite number. A decomposition that
    fails leaves the last good factor in place, and the report's `fallbacks` counts it.

    As in the authors' code, a `shampoo_beta` of -1 means the default.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "soap"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.003, betas: tuple[float | Tensor, float | Tensor] = (0.95, 0.95), shampoo_beta: float | None = None, eps: float = 1e-08, weight_decay: float | Tensor = 0.01, *, precondition_frequency: int = 10, precondition_warmup: int = 0, max_precondition_dim: int | None = None, block_size: int | None = None, merge_dims: bool = False, precondition_1d: bool = False, splits: Sequence[int] | None = None, output_axis: int = 0, estimator: str = 'shampoo', guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Shampoo(KroneckerBase):
    """Preconditions each axis by an inverse root of the gradient's covariance, and takes the length
    of the step from a simpler method, whose learning rate therefore carries over.
    A tensor without factors takes that method's step.

    Args:
        lr: The learning rate.
        betas: The decay rates of the average of the gradient, and of those of its square and
            covariances.
        eps: Added to the grafted method's denominator.
        weight_decay: Each step shrinks the weight by this times the learning rate.
        grafting: The method that sets the length of each block's step: `adam`, `adagrad` or
            `sgd`.
        matrix_eps: This times a covariance's largest eigenvalue is added to all of them.
        precondition_frequency: The number of steps from one refresh of the roots to the next.
        precondition_warmup: Each of this many first steps has a refresh. The very first always
            does.
        max_precondition_dim: A longer axis is not preconditioned. Under `None`, the limit is 8
            times the other axes together, but from 256 to 10,000, so that the cost follows the
            weight's size.
        block_size: Cuts the preconditioned axes into blocks of at most this length.
        merge_dims: Merges a tensor's short axes, other than the first.
        precondition_1d: Preconditions vectors too.
        splits: Cuts the outputs of a fused weight into these lengths, each a matrix of its own.
        output_axis: The axis that `splits` cuts: 0, or 1 in a matrix that is stored with its
            inputs first.

    `for_model` sorts a model's parameters for you.

    The options that fix the layout of the state, such as `block_size`, cannot change in mid-run.
    Gradients are clamped to where their squares add up to a finite number. A decomposition that
    fails leaves the last good factor in place, and the report's `fallbacks` counts it.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "shampoo"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.001, betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99), eps: float = 1e-08, weight_decay: float | Tensor = 0.0, *, grafting: str = 'adam', matrix_eps: float = 1e-06, precondition_frequency: int = 10, precondition_warmup: int = 10, max_precondition_dim: int | None = None, block_size: int | None = 1024, merge_dims: bool = True, precondition_1d: bool = False, splits: Sequence[int] | None = None, output_axis: int = 0, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Kron(KroneckerBase):
    """PSGD-Kron: learns a triangular factor for each axis, so that the momentum comes out white. It
    takes no root and no eigendecomposition. Its random probes follow the optimizer's seed.

    Args:
        lr: The learning rate, which is about the root mean square of a step, and at least 1/1.1
            of it. Use about a third of AdamW's.
        momentum: The decay rate of the average of the gradient.
        eps: Momentum much smaller than this is not amplified to full size.
        weight_decay: Each step shrinks the weight by this times the learning rate.
        precondition_lr: About the most that one refresh changes a factor, relative to itself.
        precondition_frequency: The number of steps from one refresh of the factors to the next.
        precondition_warmup: Each of this many first steps has a refresh. The very first always
            does.
        max_precondition_dim: A longer axis has a diagonal factor. Under `None`, the limit is 8
            times the other axes together, but from 256 to 10,000, so that the cost follows the
            weight's size.
        block_size: Cuts the axes that have triangular factors into blocks of at most this
            length.
        merge_dims: Merges a tensor's short axes, other than the first.
        precondition_1d: Gives vectors a triangular factor rather than a diagonal one.
        splits: Cuts the outputs of a fused weight into these lengths, each a matrix of its own.
        output_axis: The axis that `splits` cuts: 0, or 1 in a matrix that is stored with its
            inputs first.

    `for_model` sorts a model's parameters for you.

    The options that fix the layout of the state, such as `block_size`, cannot change in mid-run.
    Gradients are clamped to where their squares add up to a finite number. A decomposition that
    fails leaves the last good factor in place, and the report's `fallbacks` counts it.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "kron"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.001, momentum: float = 0.9, weight_decay: float | Tensor = 0.0, *, eps: float = 1e-09, precondition_lr: float = 0.1, precondition_frequency: int = 10, precondition_warmup: int = 500, max_precondition_dim: int | None = None, block_size: int | None = None, merge_dims: bool = True, precondition_1d: bool = False, splits: Sequence[int] | None = None, output_axis: int = 0, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class Stiefel(StiefelBase):
    """SGD that keeps each matrix orthonormal, and plain SGD for vectors. The first step begins by
    orthonormalising the weight. A tensor counts as its output axis against all the others.

    Args:
        lr: The learning rate.
        momentum: How much of the last step's direction is kept.
        weight_decay: An L2 penalty on vectors. An orthonormal matrix has no size to lose.
        stack_axes: How many leading axes count separate matrices.
        output_axis: Which of the remaining axes holds the outputs, from the end if negative.
        splits: Cuts the outputs of a fused weight into these lengths, each a matrix of its own.
        use_stiefel: If this is off, every tensor takes plain SGD's step.

    `for_model` keeps the weights of a model's hidden layers orthonormal, and no others.

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "stiefel"
    def __init__(self, params: ParamsT, lr: float | Tensor = 0.01, momentum: float = 0.0, weight_decay: float | Tensor = 0.0, *, stack_axes: int = 0, output_axis: int = 0, splits: Sequence[int] | None = None, use_stiefel: bool = True, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...

class KFAC(KfacBase):
    """The natural gradient, with each layer's curvature taken as a Kronecker product of two
    factors (Martens and Grosse 2015). Parameters outside the observed layers go to AdamW.

    While `kl_clip` binds, it sets the length of the step and `lr` does not. It goes by the
    weight's rate. A bias may be in another group, with its own rate, momentum and decay. Observing
    is most of the cost, so try a `factor_frequency` of 5 or 10.

    The loss may have any scale. It is measured in a unit, saved as `loss_unit`, which rises if the
    output gradients outgrow it. As the loss vanishes, the observations are scaled up to keep the
    largest output factor at a trace of 0.03, or a run that had converged would spike.

    - A step whose observations are not finite is skipped, even without a guard. A skip drops the
      batch's observations, and a checkpoint never holds any.
    - A guard clips observations with their gradients, and they count for at most 16 times their
      factor. A layer's first one is replaced if the second differs in size by that much.
    - A block without an inverse keeps its last. The layer's damping then rises 100 times, and
      each success halves it. The report has `fallbacks` and `raised_damping`.
    - A layer without a new observation uses the factors that it has. One that has never had any
      takes AdamW's step, and is reported.

    An m x n layer has 2mn + 2m² + 2n² numbers of state, of which the factors are never narrow.
    Observations take m² + n² more, and a step 3mn + m² + n² of scratch, which under `kl_clip` all
    layers hold at once.

    Args:
        lr: The learning rate of the layers.
        damping: What is added to the curvature's eigenvalues, roughly: each factor gets a
            share.
        momentum: The decay rate of the average of the gradient.
        weight_decay: Each step shrinks a weight by this times its learning rate, under AdamW
            too.
        kl_clip: The most that the step of all layers together may measure, squared, in the
            curvature.
        factor_decay: The decay rate of the factors, for each step that has observations.
        factor_frequency: The number of steps from one that takes observations to the next.
        precondition_frequency: The number of steps from one refresh of the inverses to the
            next.
        precondition_warmup: Each of this many first steps takes observations and has a refresh.
        block_size: Cuts a longer factor into as few diagonal blocks as this allows, of about
            equal length.
        adamw_lr: AdamW's learning rate. Schedules scale it as they do `lr`.
        adamw_betas: AdamW's decay rates.
        adamw_eps: Added to AdamW's denominator.

    Its layers are the model's `Linear`, ungrouped `Conv2d` and transformers' `Conv1D` modules.
    Each row of a linear layer's input counts as an example, and each image of a convolution. These
    go to AdamW: a subclass with its own `forward`, a parametrized weight, a weight that is tied to
    another kind of module, and the `out_proj` of `MultiheadAttention`, which is never called.
    Schedules scale AdamW's rate with `lr`, as under `Muon`.

    Each `backward` that reaches a weight brings new examples, and so does each call of a layer. So
    micro-batches add up to their batch, and evaluation leaves no trace. The observations follow
    when the gradients are zeroed, or are all multiplied by one number, as by a clip. Of the passes
    of `torch.autograd.grad` only the last counts, and none once `backward` has left a gradient.
    `torch.func` transforms are not observed.

    A bias is part of its layer if it is in the optimizer, and not frozen, when the weight is added.
    The state keeps that choice as `has_bias`, and a load follows it. For distributed checkpoint,
    build the optimizer as the run did, and only then freeze or thaw what the run did.

    The hooks keep each layer's input until its backward pass, and break `torch.compile`'s graph at
    each layer. Observing a convolution takes about 2k² times its input, for a k x k kernel. In a
    copy of the model they do nothing, but remove them before you pickle it.

    Replicas add up their observations by one `all_reduce`, and all skip if one has seen a NaN. If
    no group is given or found, each rank keeps its own factors, and a warning says so.

    Other arguments:
        model: It gets hooks, which last until `remove_hooks` or the end of the optimizer.
        params: Parameters or groups, in place of all the model's.
        exclude: Modules that go to AdamW, with all that they contain.
        grad_scaler: The `torch.amp.GradScaler` that scales the loss. It is found by itself if the
            steps come through `scaler.step`. A guard's loss scale needs no mention.
        process_group: The replicas to average the factors over. By default they are those of the
            `DistributedDataParallel` that the model is, or runs in.

    >>> from surefoot.torch import KFAC
    >>> model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    >>> optimizer = KFAC(model, lr=0.1)
    >>> model(torch.randn(16, 4)).square().mean().backward()
    >>> optimizer.step()
    >>> optimizer.state[model[0].weight]["input_factor"].shape
    torch.Size([1, 5, 5])

    The other keywords, such as `guard`, are the same in every class.
    """
    _algorithm = "kfac"
    def __init__(self, model: nn.Module, lr: float | Tensor = 0.1, damping: float = 0.003, momentum: float = 0.9, weight_decay: float | Tensor = 0.0, *, kl_clip: float | None = 0.01, factor_decay: float = 0.95, factor_frequency: int = 1, precondition_frequency: int = 10, precondition_warmup: int = 10, block_size: int | None = 1024, adamw_lr: float = 0.001, adamw_betas: tuple[float, float] = (0.9, 0.999), adamw_eps: float = 1e-08, params: ParamsT | None = None, exclude: Iterable[nn.Module] = (), grad_scaler: torch.amp.GradScaler | None = None, guard: Guard | None = None, rounding: Literal['stochastic', 'split', 'master', 'nearest'] = 'stochastic', state_dtype: torch.dtype | Literal['8bit'] | None = None, seed: int = 0, process_group: torch.distributed.ProcessGroup | None = None, partitioned: bool = False, cautious_weight_decay: bool = False, average: float | None = None, maximize: bool = False, foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False) -> None: ...
