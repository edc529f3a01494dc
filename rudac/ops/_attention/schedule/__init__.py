"""The kernels. They deal blocks out to cubes, skip the hidden ones, and run `algorithm` on the rest."""
