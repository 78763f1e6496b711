# MQAR, trained up to its longest rows. The benchmark itself trains on at most 256 tokens, as the plain track does.
track: mqar
task: {tokens: 1024, pairs: 256}
curriculum: [{tokens: 256, pairs: 64}, {tokens: 512, pairs: 128}]
batch_size: 8
steps: 1000
output_dir: runs/mqar_long
