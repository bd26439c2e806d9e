from collectives.cli import main

raise SystemExit(main())
