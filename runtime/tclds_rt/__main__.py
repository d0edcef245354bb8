from tclds_rt.cli import main

main()
