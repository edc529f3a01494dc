"""Forward and backward passes from `rd.grad`, beside torch's autograd."""
