import re
from collections import Counter
from pathlib import Path

import hf_ext

PACKAGE = Path(hf_ext.__file__).parent
MODULES = [path for path in PACKAGE.rglob("*.py") if path.stem != "__init__"]


def repeated(names):
    return [name for name, count in Counter(names).items() if count > 1]


def test_no_two_modules_share_a_name():
    assert repeated(path.stem for path in MODULES) == []


def test_the_architecture_page_names_every_module_and_no_other():
    page = (PACKAGE.parent / "docs" / "architecture.md").read_text()
    assert set(re.findall(r"`(?:\w+/)*(?!test_)(\w+)\.py`", page)) == {path.stem for path in MODULES}
