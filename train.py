import sys

from zenith.cli.app import main

main(["train", *sys.argv[1:]])
