"""The certificate authority that jails trust. Its key exists only in this process's memory."""

from __future__ import annotations

import functools
import ipaddress
import os
import ssl
import time
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from jail.kernel import handles

_LIFE = timedelta(days=8)
_RENEW_EVERY = 24 * 3600  # so a new gateway's authority is valid for at least a week
_CACHED_HOSTS = 128
_PEM = serialization.Encoding.PEM
_SIGNS_CERTIFICATES = x509.KeyUsage(
    digital_signature=True,
    key_cert_sign=True,
    crl_sign=True,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    encipher_only=False,
    decipher_only=False,
)


def current() -> Authority:
    return _authority_of_day(int(time.time() // _RENEW_EVERY))


@functools.lru_cache(maxsize=1)
def _authority_of_day(_day: int) -> Authority:
    return Authority()


class Authority:
    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _named(f"pyjail gateway {os.urandom(4).hex()}")
        self._born = datetime.now(UTC)
        self.pem = self._sign(
            self._name,
            self._key,
            (x509.BasicConstraints(ca=True, path_length=0), True),
            (_SIGNS_CERTIFICATES, True),
        )
        self.context_for = functools.lru_cache(_CACHED_HOSTS)(self._context_for)

    def issue(self, host: str) -> bytes:
        """A new key and a certificate for `host`, as PEM."""
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = self._sign(
            _named(host[:64]),
            key,
            (x509.BasicConstraints(ca=False, path_length=None), True),
            (x509.SubjectAlternativeName(_identities(host)), False),
            (x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False),
        )
        form = serialization.PrivateFormat.PKCS8
        return key.private_bytes(_PEM, form, serialization.NoEncryption()) + certificate

    def _context_for(self, host: str) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.num_tickets = 0
        # `ssl` loads keys only from a path, and this one never touches a disk.
        with open(handles.memfd_create("pyjail-certificate"), "wb", buffering=0) as memory:
            memory.write(self.issue(host))
            context.load_cert_chain(f"/proc/self/fd/{memory.fileno()}")
        return context

    def _sign(
        self,
        subject: x509.Name,
        key: ec.EllipticCurvePrivateKey,
        *extensions: tuple[x509.ExtensionType, bool],
    ) -> bytes:
        builder = x509.CertificateBuilder(
            issuer_name=self._name,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=self._born - timedelta(hours=1),
            not_valid_after=self._born + _LIFE,
        )
        # Strict verifiers, Python 3.13's among them, insist on both key identifiers.
        for extension, critical in (
            *extensions,
            (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
            (x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False),
        ):
            builder = builder.add_extension(extension, critical)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)


def _named(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _identities(host: str) -> list[x509.GeneralName]:
    if host == "localhost":
        return [x509.DNSName(host), *_identities("127.0.0.1"), *_identities("::1")]
    try:
        return [x509.IPAddress(ipaddress.ip_address(host))]
    except ValueError:
        return [x509.DNSName(host)]
