"""The page at /, with a policy that lets it run its own script and reach its own server, and no more."""

import base64
import hashlib
import re
from importlib import resources

from starlette.responses import HTMLResponse


def page_response() -> HTMLResponse:
    html = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    policy = (
        f"default-src 'none'; script-src {_hashes(html, 'script')}; style-src {_hashes(html, 'style')}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return HTMLResponse(
        html, headers={"content-security-policy": policy, "x-content-type-options": "nosniff"}
    )


def _hashes(html: str, tag: str) -> str:
    blocks = re.findall(f"<{tag}>(.*?)</{tag}>", html, re.DOTALL)
    digests = (base64.b64encode(hashlib.sha256(block.encode()).digest()).decode() for block in blocks)
    return " ".join(f"'sha256-{digest}'" for digest in digests)
