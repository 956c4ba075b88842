import ast
import re

from tests.support import ROOT


def test_every_quoted_message_is_in_the_code():
    """In a quotation, "..." stands for a value."""
    paths = [path for name in ("zipssl", "manifests", "kmeans", "finetune") for path in (ROOT / name).rglob("*.py")]
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_bytes())))
    strings = "\0".join(str(node.value) for node in nodes if isinstance(node, ast.Constant)).lower()
    quoted = re.findall(r"^\| `(.+?)` \|", (ROOT / "docs/troubleshooting.md").read_text("utf-8"), re.MULTILINE)
    assert len(quoted) > 30
    assert [text for text in quoted if not all(part in strings for part in text.lower().split(" ... "))] == []
