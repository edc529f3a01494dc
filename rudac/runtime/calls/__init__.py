"""What makes calls cheap: code that is written for one signature, and arguments that are checked only once."""
