from slidelake.cli.app import main

main()
