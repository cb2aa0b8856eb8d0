"""Keeping a store's user name, password and tokens out of files and messages."""

import os
import re
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from lightning_rl.errors import ConfigError

#: Of a query's parameter. An ODBC string holds its password inside.
SECRET_NAME = re.compile(
    r"password|passwd|pwd|secret|token|(api|access)[_-]?key|signature|odbc_connect", re.I
)
URI_IN_TEXT = re.compile(r"(?<![\w+.-])[\w+.-]+://\S*[^\s'\",.:;)\]}]")
VARIABLES = ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI")


def _without_query_secrets(query: str) -> str:
    pairs = parse_qsl(query, keep_blank_values=True)
    kept = [(name, value) for name, value in pairs if not SECRET_NAME.search(name)]
    return query if kept == pairs else urlencode(kept)


def _parsed(uri: str) -> str:
    """Read by the parser that will connect with it. Raises ValueError if a password's end is unclear."""
    if not re.search("[@?]", uri) or uri.startswith("sqlite:///"):
        return uri
    if uri.lower().startswith(("http://", "https://")):
        parts = urlsplit(uri)
        # Reading the port checks it: a password with a `/` leaves its first half there.
        if (parts.port is None and parts.netloc.endswith(":")) or ("@" in parts.netloc and "@" in parts.path):
            raise ValueError
        host, query = parts.netloc.rpartition("@")[2], _without_query_secrets(parts.query)
        return parts._replace(netloc=host, query=query, fragment="").geturl()

    from sqlalchemy.engine import make_url
    from sqlalchemy.exc import ArgumentError

    try:
        url = make_url(uri)
    except ArgumentError:
        raise ValueError from None
    if url.password is not None and "@" in f"{url.host}{url.database}":
        raise ValueError
    url = url.difference_update_query(list(filter(SECRET_NAME.search, url.query)))
    return url._replace(username=None, password=None).render_as_string()


def public(uri: str) -> str:
    """The URI without its credentials. Of one that cannot be read, only what is surely none of them."""
    try:
        return _parsed(uri)
    except ValueError:
        scheme = re.match(r"[\w+.-]+://|", uri)
        return (scheme[0] if scheme else "") + uri.rpartition("@")[2].partition("?")[0].rpartition("://")[2]


def check_uri(uri: str) -> None:
    """Refuse a URI that would send part of its password out as a host's name, and into errors."""
    try:
        _parsed(uri)
    except ValueError:
        raise ConfigError(
            f"Cannot read the URI of the MLflow store {public(uri)}. In its user name and password, "
            "write @ as %40, / as %2F, ? as %3F and # as %23."
        ) from None


def hide(text: str, uri: str | None = None) -> str:
    """`text` without the credentials of any URI in it. `uri` is found even if it holds spaces."""
    for known in filter(None, (uri, *map(os.environ.get, VARIABLES))):
        text = text.replace(known, public(known))
    text = URI_IN_TEXT.sub(lambda found: public(found[0]), text)
    # An HTTP library also repeats a request's path and query without its host.
    return re.sub(r"(?<=[?&])([\w-]+)=[^\s&]*", lambda x: x[1] if SECRET_NAME.search(x[1]) else x[0], text)


def public_options(options: Any) -> Any:
    """A config in which every `tracking_uri` is public: ours, and that of any logger."""
    if isinstance(options, list):
        return [public_options(part) for part in options]
    if not isinstance(options, dict):
        return options
    return {
        name: public(part) if name == "tracking_uri" and isinstance(part, str) else public_options(part)
        for name, part in options.items()
    }
