# A track sets its own protocol, so a recipe lists only what it changes.
track: mutation
output_dir: runs/mutation
