from tokenmill_ops.cli import main

main()
