# The data of the run in `model.path`, or else the built-in complaints.
auto: true
