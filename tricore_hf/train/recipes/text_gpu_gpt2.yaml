# GPT-2 with the size, data and budget of text_gpu.yaml.
model:
  architecture: gpt2
  hidden_size: 256
  num_hidden_layers: 4
  num_heads: 4
  tie_word_embeddings: true
context: 512
batch_size: 32
steps: 5000
optimizer: muon
learning_rate: 0.003
mixed_precision: bf16
output_dir: runs/text_gpu_gpt2
