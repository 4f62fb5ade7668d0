"""Keeps pandas from giving ``nfs://`` to urllib, which knows the scheme and cannot open it.

On import, pandas copies urllib's lists of schemes, and only what is in none of them goes to fsspec.
"""

import sys
import urllib.parse


def claim_scheme() -> None:
    # urllib itself needs this entry only for URLs without a host, and ours always have one.
    if "nfs" in urllib.parse.uses_netloc:
        urllib.parse.uses_netloc.remove("nfs")
    getattr(sys.modules.get("pandas.io.common"), "_VALID_URLS", set()).discard("nfs")
