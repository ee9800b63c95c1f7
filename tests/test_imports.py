import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = """
    errors allocator rng files hardware plugins losses terms config configs
    data models ensemble fused_attention methods runs evaluation training experiments cli
""".split()  # noqa: SIM905


def test_imports_point_one_way():
    upward = []
    for path in *ROOT.glob("sslkd/**/*.py"), *ROOT.glob("configs/**/*.py"):
        own = path.relative_to(ROOT).as_posix().removeprefix("sslkd/")
        if own != "__init__.py":
            allowed = LAYERS[: LAYERS.index(re.split("[/.]", own)[0]) + 1]
            found = re.findall(r"from sslkd(?:\.(\w+)| import (.+))", path.read_text("utf-8"))
            names = [name for pair in found for name in "".join(pair).split(", ")]
            upward += [(own, name) for name in names if name not in allowed]
    assert upward == []
