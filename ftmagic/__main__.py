from ftmagic.cli import main

raise SystemExit(main())
