"""Builds the TLS contexts with which Dejavox's clients verify servers."""

import ssl


def trusting(ca_file: str | None = None) -> ssl.SSLContext:
    """Create a client context that trusts `ca_file`, or else the system's authorities.

    Raises `OSError` for a file that cannot be used.
    """
    return accept_private_authorities(ssl.create_default_context(cafile=ca_file))


def accept_private_authorities(context: ssl.SSLContext) -> ssl.SSLContext:
    """Make a context accept a certificate authority whose certificate has no key usage.

    From Python 3.13 the default context refuses those, and `openssl req -x509` and Strimzi make
    them. Chains, dates and host names are still verified.
    """
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
