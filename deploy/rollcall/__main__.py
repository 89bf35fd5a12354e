from rollcall.cli.main import main

raise SystemExit(main())
