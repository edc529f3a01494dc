"""Tracing gradients: `derived` is for `rd.grad` and `rd.vjp`, and `custom` for `defvjp`.

The transform itself is `rudac.ir.gradients`.
"""
