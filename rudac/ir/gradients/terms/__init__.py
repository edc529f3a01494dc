"""The terms that each op on whole tensors adds to the gradients of its inputs. `rules` has the table."""
