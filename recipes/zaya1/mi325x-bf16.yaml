# One pass a step on each of 8 GPUs, of the largest size that Primus found to fit.
extends: base.yaml
mixed_precision: bf16
batch_size: 216
global_batch_size: 1728
output_dir: outputs/zaya1-mi325x-bf16
