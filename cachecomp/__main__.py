from cachecomp.cli import main

main(prog_name="cachecomp")
