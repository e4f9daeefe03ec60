from kernelpick.cli import main

main()
