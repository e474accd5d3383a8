# The fine-tuning guide's QLoRA run. The guide puts it at 10 GB; the frozen weights alone are 20.7 GB.
extends: guide-lora.yaml
use_qlora: true
lora_r: 8
learning_rate: 2.0e-4
output_dir: outputs/guide-qlora
