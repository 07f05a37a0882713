import sys

from goldens.cli import main

sys.exit(main())
