# One pass a step on each of 8 GPUs, of the largest size that Primus found to fit.
extends: base.yaml
mixed_precision: fp8
fp8_recipe: tensorwise
batch_size: 120
global_batch_size: 960
output_dir: outputs/zaya1-mi300x-fp8
