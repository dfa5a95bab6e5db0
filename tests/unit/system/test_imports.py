import re
import sys
from pathlib import Path

import rankwise.system


def test_the_package_imports_only_the_standard_library():
    source = "".join(file.read_text() for file in Path(rankwise.system.__path__[0]).glob("*.py"))
    imported = set(re.findall(r"^ *(?:from|import) (\w+)", source, re.MULTILINE))
    assert "os" in imported
    assert imported <= sys.stdlib_module_names
