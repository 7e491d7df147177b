"""Empty packages, for tests of what an installer chooses."""

import zipfile
from pathlib import Path

__all__: list[str] = []


def publish(index: Path, name: str, version: str, *requirements: str) -> Path:
    """Put a wheel into the folder `index`, which serves as a package index."""
    stem = f"{name.replace('-', '_')}-{version}"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    fields += [f"Requires-Dist: {each}" for each in requirements]
    files = {"METADATA": "\n".join(fields), "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true"}
    files["RECORD"] = "".join(f"{stem}.dist-info/{file},,\n" for file in [*files, "RECORD"])
    path = index / name / f"{stem}-py3-none-any.whl"
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in files.items():
            wheel.writestr(f"{stem}.dist-info/{file}", text)
    links = (f'<a href="{each.name}">{each.name}</a>' for each in path.parent.glob("*.whl"))
    (path.parent / "index.html").write_text("\n".join(links))
    return path
