# Pretrains 4 million parameters, and their tokenizer, in a few minutes on 2 cores.
# Any text file will do; <|endoftext|> ends each document. About 2 MB of simple stories suits these sizes.
#
#   zenith train recipes/tiny-stories.yaml --train_data stories.txt
architecture: gpt-4m
vocab_size: 4096
train_data: ${TRAIN_DATA:data/stories.txt}
max_seq_length: 256
global_batch_size: 16
epochs: 4
optimizer: muon
learning_rate: 3.0e-3
output_dir: outputs/tiny-stories
