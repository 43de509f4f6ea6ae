"""The Python code in the README and the manual runs, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

from ranks import LOOPBACK

ROOT = Path(__file__).parents[2]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
# What `torchrun` would set for one process.
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```python" in text])
def test_a_page_is_one_program(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in (ONE_RANK | {"GLOO_SOCKET_IFNAME": LOOPBACK}).items():
        if "init_process_group" in PAGES[page]:
            monkeypatch.setenv(name, value)
    text, names = PAGES[page], {}
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        # At its own line, so that a traceback points into the page.
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, ROOT / page, "exec"), names)


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings
            ]
