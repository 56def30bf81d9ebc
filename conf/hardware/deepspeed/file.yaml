# Your own DeepSpeed JSON. Batch sizes, precision, optimizer and schedule still come from the run.
path: ???
