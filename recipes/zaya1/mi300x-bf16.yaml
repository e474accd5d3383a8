# One pass a step on each of 8 GPUs, of the largest size that Primus found to fit.
extends: base.yaml
mixed_precision: bf16
batch_size: 128
global_batch_size: 1024
output_dir: outputs/zaya1-mi300x-bf16
