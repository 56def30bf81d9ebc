# Run on this machine: in this process, or under torchrun when there are several.
name: local
