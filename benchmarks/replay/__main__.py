from benchmarks.replay.cli import main

raise SystemExit(main())
