from specjax.cli import main

main()
