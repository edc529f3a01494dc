from rudac.runtime.interop.torch_threads import following_torch as following_torch  # TEMPORARY
