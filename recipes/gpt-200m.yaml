# 205.6 million parameters, one epoch over TinyStories: Simon-Pierre Boucher's run for an M3 Ultra.
#
#   zenith plan recipes/gpt-200m.yaml --corpus_tokens 407344713 --hardware m3-ultra
architecture: gpt-200m
train_data: ${TRAIN_DATA:data/TinyStories-train.txt}
max_seq_length: 1024
epochs: 1
batch_size: 8
gradient_accumulation_steps: 32
learning_rate: 3.0e-4
warmup_steps: 155
min_lr_ratio: 0.1
weight_decay: 0.1
beta2: 0.95
mixed_precision: ${PRECISION:f32}
checkpoint_every: 100
eval_every: 100
eval_batches: 10
seed: 1337
output_dir: outputs/gpt-200m
