"""Tracing gradients: `derived` for `rd.grad` and `rd.vjp`, and `custom` for `defvjp`. `rudac.ir.gradients` does the work."""
