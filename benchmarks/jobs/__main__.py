from benchmarks.jobs.cli import main

main()
