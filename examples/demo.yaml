# Teaches a small chat model to answer as a ship's captain. The 60 chats are model-written.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
train_data: examples/captain.json
use_lora: true
output_dir: outputs/demo
