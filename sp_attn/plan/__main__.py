from sp_attn.plan.cli import main

raise SystemExit(main())
