"""Steps that span the ranks of a `torch.distributed` job. docs/distributed.md is the manual.

Nothing here does an optimizer's maths: it decides where each tensor is updated, and moves bytes.
Import its modules only once a job has begun, since `DTensor` takes a second to load.
"""
