"""Did it work? Test sets, judges, paired comparisons and the report."""
