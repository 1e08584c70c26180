from detbench.cli.main import main

main()
