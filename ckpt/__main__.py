import sys

from ckpt.cli.main import main

sys.exit(main())
