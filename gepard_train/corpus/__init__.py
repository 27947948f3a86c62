"""Reading users' data into a corpus, and drawing batches from one."""
