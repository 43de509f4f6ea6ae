"""Which box of a tensor each rank holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

from surefoot import _native

Box = tuple[slice, ...]


def local(tensor: Tensor) -> Tensor:
    """This rank's elements."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def lengths(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


@dataclass(frozen=True)
class ShardLayout:
    """A shape, laid over a mesh. Ranks are global ones."""

    shape: torch.Size
    mesh: DeviceMesh
    placements: tuple[Placement, ...]

    @staticmethod
    def of(tensor: DTensor, label: str) -> ShardLayout:
        """The tensor's own, or an error if its shards are not boxes."""
        layout = ShardLayout(tensor.shape, tensor.device_mesh, tensor.placements)
        if not (layout._is_boxed() and lengths(layout.own_box) == local(tensor).shape):
            raise TypeError(
                f"{label}: it is placed as {list(tensor.placements)} on the ranks "
                f"{list(layout.ranks)}, which Surefoot does not support"
            )
        return layout

    def with_shape(self, shape: Sequence[int]) -> ShardLayout:
        """For state that is cut along the same axes, such as the scales of blocks."""
        same = torch.Size(shape) == self.shape
        return self if same else ShardLayout(torch.Size(shape), self.mesh, self.placements)

    def reshaped(self, shape: torch.Size) -> ShardLayout:
        """For other state of this tensor: even slices of its longest axis over all the ranks."""
        if shape == self.shape and self.cuts:
            return self
        placement = Shard(shape.index(max(shape))) if shape else Replicate()
        return ShardLayout(shape, self.mesh, (placement,) * self.mesh.ndim)

    @cached_property
    def ranks(self) -> dict[int, tuple[int, ...]]:
        """Each rank's coordinates in the mesh."""
        return {int(rank): at for at, rank in np.ndenumerate(self.mesh.mesh.numpy())}

    @cached_property
    def cuts(self) -> list[tuple[int, int]]:
        """The mesh's axes that cut the tensor, with the axis that each cuts, outermost first."""
        cuts = [
            (isinstance(placement, _StridedShard), along, placement.dim)
            for along, placement in enumerate(self.placements)
            if isinstance(placement, Shard | _StridedShard) and self.mesh.size(along) > 1
        ]
        # FSDP over tensor parallelism lists its own cut first, but makes it last.
        return [(along, axis) for _, along, axis in sorted(cuts)]

    @cached_property
    def copies(self) -> tuple[int, ...]:
        """The mesh's axes that repeat the tensor."""
        cutting = dict(self.cuts)
        axes = range(self.mesh.ndim)
        return tuple(axis for axis in axes if axis not in cutting and self.mesh.size(axis) > 1)

    def copy_on(self, rank: int) -> tuple[int, ...]:
        """Which of the copies a rank has a part of. The first is all zeros."""
        return tuple(self.ranks[rank][along] for along in self.copies)

    @cached_property
    def boxes(self) -> dict[int, Box]:
        """Each rank's box, which may be empty."""
        return {rank: self._box(at) for rank, at in self.ranks.items()}

    def cuts_blocks(self, is_complex: bool) -> bool:
        """Whether a rank has only part of a block of 8-bit state. Those lie along the rows."""
        is_one_row = (
            len(self.shape) + is_complex == 1 and self.shape[0] >= _native.SHORTEST_8BIT_VECTOR
        )
        if not any(axis > 0 or is_one_row for _, axis in self.cuts):
            return False
        starts = (box[-1].start for box in self.boxes.values() if 0 not in lengths(box))
        return len(self.shape) + is_complex > 2 or any(it % _native.BLOCK for it in starts)

    @cached_property
    def own_box(self) -> Box:
        return self.boxes[self.mesh.get_rank()]

    def wrap(self, part: Tensor) -> DTensor:
        """A `DTensor` of this rank's part. `from_local` would move it to the mesh's device."""
        strides = tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        spec = DTensorSpec(self.mesh, self.placements, TensorMeta(self.shape, strides, part.dtype))
        return DTensor(part, spec, requires_grad=False)

    def _box(self, at: tuple[int, ...]) -> Box:
        box = [slice(0, length) for length in self.shape]
        for along, axis in self.cuts:
            start, stop = box[axis].start, box[axis].stop
            size = math.ceil((stop - start) / self.mesh.size(along))
            box[axis] = slice(*(min(start + size * (at[along] + end), stop) for end in (0, 1)))
        return tuple(box)

    def _is_boxed(self) -> bool:
        known = all(type(it) in (Replicate, Shard, _StridedShard) for it in self.placements)
        if not known or self.mesh.get_coordinate() is None:
            return False
        for position, (along, axis) in enumerate(self.cuts):
            earlier = [other for other, cut in self.cuts[:position] if cut == axis]
            out_of_turn = math.prod(self.mesh.size(other) for other in earlier if other > along)
            if getattr(self.placements[along], "split_factor", 1) != out_of_turn:
                return False
        return True
