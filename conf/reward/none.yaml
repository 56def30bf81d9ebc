# No reward, for algo=distill.
{}
