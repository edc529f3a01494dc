"""Finding the ops on whole tensors that one kernel can compute together."""
