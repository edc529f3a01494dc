"""Other libraries' arrays and threads. No other part of the runtime knows of torch, and this one never imports it."""
