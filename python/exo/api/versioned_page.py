"""The dashboard's page, with a hash of each script and style sheet in that file's address.

There are some eighty. A browser can then keep them without asking about each on every load, and
the first load fetches them together rather than one level of imports after another.
"""

import base64
import hashlib
import json
import re
from pathlib import Path

VERSION_QUERY = "v="
_ENTRY = '<script type="module"'


def versioned_page(folder: Path) -> tuple[str, str]:
    """The HTML, and the hash by which a content security policy allows its import map."""
    addresses = {}
    for file in sorted((folder / "assets").rglob("[!.]*")):
        name = file.relative_to(folder).as_posix()
        if file.suffix in (".js", ".css") and not name.startswith("assets/docs/"):
            version = hashlib.sha256(file.read_bytes()).hexdigest()[:16]
            addresses[name] = f"{name}?{VERSION_QUERY}{version}"
    modules = {f"./{name}": f"./{it}" for name, it in addresses.items() if name.endswith(".js")}
    import_map = json.dumps({"imports": modules})
    preloads = "".join(f'<link rel="modulepreload" href="{it}" />' for it in modules.values())

    page = (folder / "index.html").read_text(encoding="utf-8")
    page = re.sub(r'assets/[^"]+', lambda name: addresses.get(name[0], name[0]), page)
    page = page.replace(_ENTRY, f'<script type="importmap">{import_map}</script>{preloads}{_ENTRY}')
    digest = base64.b64encode(hashlib.sha256(import_map.encode()).digest()).decode()
    return page, f"sha256-{digest}"
