from rudac.lower.passes.slicing import backward_slice

derivation = backward_slice  # TEMPORARY
