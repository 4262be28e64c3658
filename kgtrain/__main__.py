from kgtrain.cli import main

main()
