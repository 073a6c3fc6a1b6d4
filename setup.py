import sys
from pathlib import Path

from setuptools import Extension, setup

sys.path.insert(0, str(Path(__file__).parent))

from tools.build.command import NinjaBuild

# The sources are listed in tools/build/ninja_file.py; this entry marks the wheel as platform-specific.
setup(ext_modules=[Extension("tilewright._host", sources=[])], cmdclass={"build_ext": NinjaBuild})
