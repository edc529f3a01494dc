"""The GPU back end: `distribute` turns tile kernels into unit kernels, and a class for each driver emits those."""
