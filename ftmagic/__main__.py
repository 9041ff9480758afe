from ftmagic.ui.cli import main

raise SystemExit(main())
