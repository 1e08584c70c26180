from detbench.cli.entry import main

main()
