"""scripts/check-includes, on a made-up source tree."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "check-includes"
TREE = {
    "CMakeLists.txt": "set(folders\n    core\n    plan/search plan)\n",
    "core/error.h": "#include <string>\n",
    "core/text/words.h": '#include "tiercel/core/error.h"\n',
    "plan/search/search.h": '#include "tiercel/core/text/words.h"\n',
    "plan/plan.cpp": '#include "tiercel/plan/search/search.h"\n',
}


def check(root, changes):
    for name, text in (TREE | changes).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return subprocess.run([sys.executable, "-S", SCRIPT, root], capture_output=True, text=True)


def test_includes_in_order_pass(tmp_path):
    finished = check(tmp_path, {})
    assert (finished.returncode, finished.stderr) == (0, "")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("core/a.h", '\n#include "tiercel/plan/plan.h"', "a.h:2: core includes plan/plan.h"),
        ("core/text/a.cu", "#  include <tiercel/plan/plan.h>", "core includes plan/plan.h"),
        ("plan/search/a.h", '#include "tiercel/plan/plan.h"', "plan comes after it"),
        ("core/a.h", '#include "../plan/plan.h"', "give the whole path"),
        ("core/a.h", '#include "tiercel/core/../plan/plan.h"', "give the whole path"),
        ("plan/a.h", '#include "tiercel/misc/a.h"', "misc/a.h is in no listed folder"),
        ("misc/a.h", "", "misc/a.h: its folder is not listed"),
        ("CMakeLists.txt", "set(folders core gone plan)", "gone is listed, but not there"),
    ],
)
def test_a_breach_fails_and_is_named(tmp_path, name, text, message):
    finished = check(tmp_path, {name: text})
    assert finished.returncode == 1
    assert message in finished.stderr
