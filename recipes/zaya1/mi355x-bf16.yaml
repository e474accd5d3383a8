# Primus has not sized the batch for this GPU. `zenith plan --batch_size N` says what else fits.
extends: base.yaml
mixed_precision: bf16
batch_size: 1
global_batch_size: 8
output_dir: outputs/zaya1-mi355x-bf16
