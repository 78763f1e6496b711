from tricore_hf.cli import main

main()
