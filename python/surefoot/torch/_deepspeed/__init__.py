"""Steps under DeepSpeed, which is never imported here.

DeepSpeed tells an optimizer nothing. It wraps it, and replaces the parameters in its groups with
master copies. So the wrapper is found on the call stack, the first time that it calls.
"""

from surefoot.torch._deepspeed.host import follow_deepspeed, under_deepspeed

__all__ = ["follow_deepspeed", "under_deepspeed"]
