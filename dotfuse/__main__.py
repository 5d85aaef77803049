"""`python -m dotfuse`."""

from dotfuse.tools.cli import main

raise SystemExit(main())
