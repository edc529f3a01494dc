"""From IR to a `.vmfb`. `pipeline` lists the steps."""
