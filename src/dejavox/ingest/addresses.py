"""Parses a query's source, which may be an IP address and port, a phone number or a device."""

import ipaddress
import re

_WITH_PORT = re.compile(r"(?:\[(.+)\]|([^:]+)):([0-9]{1,5})")


def address(source: str) -> tuple[str | None, int | None]:
    """Extract the IP address and the port from a source. Each is None if it is absent."""
    host, port = source, None
    if (found := _WITH_PORT.fullmatch(source)) and int(found[3]) < 2**16:
        host, port = found[1] or found[2], int(found[3])
    try:
        parsed = ipaddress.ip_address(host)
    except ValueError:
        return None, None
    return (None, None) if "%" in host else (str(parsed), port)


def without_port(source: str) -> str:
    """Strip the port from an IP address, so that all of its ports count as one source."""
    return address(source)[0] or source
