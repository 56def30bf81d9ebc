# 2,800 model-written requests for a short text, which ship in the package: 70 forms on each of 40 subjects.
_target_: exp.data.named.requests.load_requests
size: null
eval_size: 32
