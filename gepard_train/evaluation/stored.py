"""The files of an evaluation's folder."""

FORMAT_VERSION = 1
RESULTS_FILE = "results.json"
TABLE_FILE = "samples.parquet"
PAGE_FILE = "report.html"
