"""`tricore train` as a script, for `accelerate launch`."""

import sys

from tricore_hf.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
