# TensorBoard alone, which every run writes.
name: null
