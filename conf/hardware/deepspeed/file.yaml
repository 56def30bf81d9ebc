# Your own DeepSpeed JSON file.
path: ???
