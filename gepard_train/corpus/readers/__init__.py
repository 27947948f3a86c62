"""One reader for each way that people arrange recordings. `detect` chooses among them."""
