"""Functions with the signatures and the conventions of other libraries', which run rudac's ops."""
