"""MkDocs hooks that give the site the examples and the changelog, which lie outside docs/."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

_ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {"changelog.md": (_ROOT / "CHANGELOG.md").read_text().replace("](docs/", "](")}
    for path in (_ROOT / "examples").glob("*.py"):
        pages[f"examples/{path.stem}.md"] = f"# {path.name}\n\n```python\n{path.read_text()}```\n"
    for name, text in pages.items():
        unlisted = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, name, content=text, inclusion=unlisted))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    markdown = markdown.replace("](../CHANGELOG.md)", "](changelog.md)")
    return re.sub(r"\]\(\.\./examples/(\w+)\.py\)", r"](examples/\1.md)", markdown)
