"""How every TLS client here checks its server."""

import ssl


def trusting(ca_file: str | None = None) -> ssl.SSLContext:
    """With no file, the system's authorities. Raises `OSError` for a file that cannot be used."""
    return accept_private_authorities(ssl.create_default_context(cafile=ca_file))


def accept_private_authorities(context: ssl.SSLContext) -> ssl.SSLContext:
    """From Python 3.13, a context refuses an authority whose certificate has no key usage.

    `openssl req -x509` and Strimzi make those. Chains, dates and host names are still verified.
    """
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
