from anyhead._tools.cli.app import main

main()
