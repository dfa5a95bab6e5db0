from rankwise.cli.main import main

main()
