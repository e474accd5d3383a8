# ZAYA1-8B from random weights, for 30 steps on mock data: what the recipes of each GPU and precision share.
# The values are those of AMD's Primus, for a node of 8 GPUs. None has run on those GPUs with Zenith.
#
#   zenith plan recipes/zaya1/mi300x-fp8.yaml --hardware mi300x --devices 8
architecture: {extends: zaya1-8b, max_position_embeddings: 4096}
mock_data: true
max_seq_length: 128
max_steps: 30
learning_rate: 1.0e-5
warmup_steps: 1
min_lr_ratio: 0
weight_decay: 0.1
beta1: 0.9
beta2: 0.95
checkpoint_every: 20000
