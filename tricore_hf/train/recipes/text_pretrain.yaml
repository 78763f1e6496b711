# The size of GPT-2 small, on 2.6B tokens of a Hub dataset. Each process holds 256 / (8 × processes) rows at a time.
#   accelerate launch --config_file training/accelerate/ddp.yaml training/train.py --config text_pretrain
text: HuggingFaceFW/fineweb-edu
text_config: sample-10BT
text_max_tokens: 2_650_000_000
validation_fraction: 0.002
tokenizer: openai-community/gpt2
model:
  hidden_size: 768
  num_hidden_layers: 12
  num_heads: 12
  max_loops: 0
  lookback: true
  gated_mlp: true
  tie_word_embeddings: true
  text_init: true
  gate_gain: 1.0
  fast_decay_init: 4.5
context: 1024
batch_size: 256
gradient_accumulation_steps: 8
steps: 10000
optimizer: muon
learning_rate: 0.002
warmup_fraction: 0.02
beta2: 0.95
mixed_precision: bf16
compile: true
evaluations: 20
output_dir: runs/text_pretrain
