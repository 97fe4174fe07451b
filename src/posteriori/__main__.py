"""`python -m posteriori` is the same as the `posteriori` command."""

from posteriori.cli import main

raise SystemExit(main())
