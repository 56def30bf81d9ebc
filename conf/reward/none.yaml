# No reward, for distillation and the supervised algorithms.
{}
