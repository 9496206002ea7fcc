import sys

from dimfold._cli import main

sys.exit(main())
