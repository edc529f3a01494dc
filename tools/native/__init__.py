"""The source of the runtime's native code, which `rudac.runtime.drivers.native` describes."""
