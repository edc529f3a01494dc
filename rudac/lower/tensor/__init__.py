"""Operations on whole tensors: their fusion, and the kernels that compute them."""
