"""Attention over a sequence that is sharded across a `torch.distributed` group."""
