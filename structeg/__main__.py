from structeg.cli import main

main()
