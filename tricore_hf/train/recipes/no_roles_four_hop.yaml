# The model learns for itself which tokens to write and which to pass over.
track: four_hop
model:
  discover_roles: false
  hidden_size: 128
  num_heads: 2
  gate_gain: 1.0
  trace_gate_init: 3.0
  readout_init: 64.0
batch_size: 32
steps: 200
output_dir: runs/no_roles_four_hop
