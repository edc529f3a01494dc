"""Runs the cases of `rudac check` as aarch64 artifacts, in rudac's own runtime under QEMU. That is not hardware.

tools/emulation/install.sh FOLDER && python -m tools.emulation FOLDER
"""
