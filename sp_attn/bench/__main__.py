from sp_attn.bench.cli import main

raise SystemExit(main())
