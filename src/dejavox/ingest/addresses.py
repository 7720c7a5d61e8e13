"""A query's source may be an address, an address and port, a phone number or a device."""

import ipaddress
import re

_WITH_PORT = re.compile(r"(?:\[(.+)\]|([^:]+)):([0-9]{1,5})")


def address(source: str) -> tuple[str | None, int | None]:
    """The IP address and port, where the source has them."""
    host, port = source, None
    if (found := _WITH_PORT.fullmatch(source)) and int(found[3]) < 2**16:
        host, port = found[1] or found[2], int(found[3])
    try:
        parsed = ipaddress.ip_address(host)
    except ValueError:
        return None, None
    return (None, None) if "%" in host else (str(parsed), port)


def without_port(source: str) -> str:
    """An address is one source whatever its port."""
    return address(source)[0] or source
