"""Runs compiled code. Nothing here needs the compiler, and IREE's runtime is imported only when code is loaded.

Each line imports only those above it:

    sections, process     forks and exits, and what this process has opened in IREE
    dlpack                the structures in which libraries pass arrays
    scalars, operands     the arguments of a launch
    drivers/              finding devices, and running a module on one
    devices, device_arrays
    interop/              other libraries' arrays and threads
    calls/                generated code for the usual calls, and what bound calls need
    launcher              checks a call against a signature
    artifacts/            saved files and the disk cache
"""
