from zenith.cli.app import main

main()
