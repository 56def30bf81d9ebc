# Word problems whose answer is the product of two three-digit numbers. Use with `reward=accuracy`.
_target_: exp.data.named.products.load_products
asides: 1
size: 2000
eval_size: 64
