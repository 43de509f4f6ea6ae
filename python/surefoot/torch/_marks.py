"""What a group says of its method, under a key that every checkpoint has."""

from surefoot.torch._engine import Group

# The key under which a group names its method. Users' groups may have a plain "algorithm".
ALGORITHM = "surefoot_algorithm"
# Marks follow that name, as in "muon+ratio". They cannot be keys, since distributed checkpoint
# fails on a key that an older checkpoint lacks.
# AdamW's rate follows `lr` even if `base_lr` is 0 or `use_muon` is false. Without this mark it
# stands still in the first case, and is `lr` itself in the second.
RATIO = "ratio"
# The group's gains and biases do not decay.
NO_DECAY = "no_decay"


def has_mark(group: Group, name: str) -> bool:
    return name in group.get(ALGORITHM, "").split("+")


def mark(group: Group, name: str, is_set: bool) -> Group:
    """The change to a group that sets or clears a mark."""
    algorithm, *marks = group[ALGORITHM].split("+")
    kept = {*marks, name} if is_set else {*marks} - {name}
    return {ALGORITHM: "+".join([algorithm, *sorted(kept)])}
