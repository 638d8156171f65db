from anyhead._cli.app import main

main()
