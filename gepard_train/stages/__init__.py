"""One module for each job: a config goes in, and a `Result` comes out. Commands and the Python API call these."""
