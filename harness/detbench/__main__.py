from detbench.commands.entry import main

main()
