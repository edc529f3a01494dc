"""Running the arithmetic of transformers' own modules as rudac programs.

A switched module's `forward` is traced once for each kind of call. So what is fused is what the model's code does, and
not what a table of architectures says. `tracing` gives a `graph` of `operations`, and between them the steps that stay
in Python, such as attention and a cache's own methods. A call that cannot be traced runs as it did.

`plans` turns a trace into a function: guards, steps, and `segments` of operations. A segment runs as a `program`,
unless torch wins the `race`. `modules` finds the plan for a call, and `watching` notices when a trace no longer holds.
`weights` has the quantised copies.
"""
