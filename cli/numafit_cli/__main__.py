from numafit_cli.main import main

main()
