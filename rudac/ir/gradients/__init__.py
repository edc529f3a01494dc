"""Reverse-mode differentiation of host code: it appends a backward pass to the ops of a forward pass.

Each buffer that has a gradient gets a *shadow* of the same layout, so a view of the one is a view of the other. The
backward pass goes through the ops from the last. For each, it takes the gradient of what the op wrote out of its
shadow, and adds a *term* to the shadow of each input.

| module | job |
|---|---|
| `reverse`, `pruning` | The walk through blocks, loops and branches, and dropping calls that it has no use for. |
| `terms` | The rule for each op on whole tensors. |
| `shadows`, `heaps` | Where gradients are kept, and how terms are added to them. |
| `saving` | The forward pass's tensors, as the backward pass finds them. |
| `activity`, `memory` | Which buffers have a gradient at each op, and which may be the same. |
| `scalars`, `counts`, `arrays` | Repeating the host's arithmetic, comparing sizes, and emitting tensor ops. |
| `forward` | What the front end hands over. |

A module imports only from its own row and those below it.
"""
