# 200 model-written requests for a one-star review, which ship in the package. With no reward chosen, the run is the
# demonstration, and takes the settings of `experiment=quickstart` that suit its model and algorithm.
_target_: exp.data.named.reviews.load_reviews
size: null
eval_size: 32
