"""Steps that span the ranks of a `torch.distributed` job. docs/distributed.md is the manual.

Nothing here does an optimizer's maths: it decides where each tensor is updated, and moves bytes.
Import its modules only once a job has begun, since `DTensor` takes a second to load.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from surefoot.torch._base import Base
from surefoot.torch._deepspeed import follow_deepspeed
from surefoot.torch._engine import Group
from surefoot.torch._ranks import has_begun

if TYPE_CHECKING:
    from surefoot.torch._distributed.assignment import Assignment


def assignment_of(optimizer: Base, groups: list[Group] | None = None) -> Assignment | None:
    """Where its parameters live, or those of other groups. `None` outside a distributed job."""
    if not has_begun():
        return None
    from surefoot.torch._distributed.assignment import Assignment

    follow_deepspeed(optimizer)
    if groups is not None:
        return Assignment(optimizer, groups)
    kept: Assignment | None = optimizer._assignment
    if kept is None or not kept.fits(optimizer.param_groups):
        # Wrappers put their own parameters in place after the groups have been added.
        for group in optimizer.param_groups:
            optimizer._check_flattened(group, is_guarded=bool(optimizer._guarded_groups()))
        kept = optimizer._assignment = Assignment(optimizer, optimizer.param_groups)
    return kept
