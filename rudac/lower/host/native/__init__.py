"""Host code as machine code for the CPU, which is many times as fast as IREE's virtual machine.

It runs the same stages. A buffer is its address, and a launch goes straight to the runtime's team of threads.
`rudac.ir.native_host` has its contract with the runtime.
"""
