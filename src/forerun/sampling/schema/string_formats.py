"""Regexes for the values of `format` that pydantic, zod and the standard have.

llguidance knows ten, and lets through what validators refuse, such as 29 February in any year or
an address with no dot. Each of these matches only what pydantic and the standard both accept.
"""

_HEX = "[0-9a-fA-F]"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = (
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])"
    "|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
)
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_CLOCK = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,9}})?"
_ZONE = f"(?:Z|[+-]{_MINUTE})"
_N = "[0-9]{1,6}"
_HOURS = f"T(?:{_N}H(?:{_N}M(?:{_N}S)?)?|{_N}M(?:{_N}S)?|{_N}S)"
_DAYS = f"(?:{_N}Y(?:{_N}M(?:{_N}D)?)?|{_N}M(?:{_N}D)?|{_N}D)"

_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"(?:{_BYTE}\.){{3}}{_BYTE}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(least: int, most: int) -> str:
    some = f"(?:{_GROUP}(?::{_GROUP}){{{max(least - 1, 0)},{most - 1}}})" if most else ""
    return f"{some}?" if most and not least else some


_IPV6 = "(?:{}|{})".format(
    _groups(8, 8), "|".join(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))
)
_IPV4_INTERFACE = f"{_IPV4}(?:/(?:3[0-2]|[12]?[0-9]))?"
_IPV6_INTERFACE = f"{_IPV6}(?:/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"


def _ipv4_network(bits: int) -> str:
    """The regex of IPv4 networks with a prefix of so many bits, after which all bits are 0."""
    whole, partial = divmod(bits, 8)
    edge = [f"(?:{'|'.join(map(str, range(0, 256, 256 >> partial)))})"] if partial else []
    return r"\.".join([*[_BYTE] * whole, *edge, *"0000"][:4]) + f"/{bits}"


_IPV4_NETWORK = "|".join(map(_ipv4_network, range(33)))
_IPV6_NETWORK = "|".join(
    [f"{_IPV6}/128"]
    + [f"{_groups(0, n)}::/(?:{'|'.join(map(str, range(16 * n, 16 * n + 16)))})" for n in range(8)]
)

# No two hyphens in a row, which may announce Punycode. At most 63 characters.
_LABEL = "[A-Za-z0-9](?:-?[A-Za-z0-9]){0,31}"
_LAST_LABEL = "[A-Za-z](?:-?[A-Za-z0-9]){0,31}"
_MAILBOX = r"[A-Za-z0-9_%+'-]{1,30}(?:\.[A-Za-z0-9_%+'-]{1,15}){0,2}"
_EMAIL = rf"{_MAILBOX}@(?:{_LABEL}\.){{1,3}}[A-Za-z]{{2,12}}"

_URL_CHAR = f"(?:[A-Za-z0-9._~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_PATH = f"(?:/{_URL_CHAR}*)*"
_QUERY = rf"(?:\?(?:{_URL_CHAR}|[/?])*)?(?:#(?:{_URL_CHAR}|[/?])*)?"
_WORD = "[A-Za-z0-9_]+(?:-[A-Za-z0-9_]+)*"
_PORT = "(?:[1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
_HOST = rf"(?:(?:{_WORD}\.)*[A-Za-z](?:-?[A-Za-z0-9_])*|{_IPV4}|\[{_IPV6}\])(?::{_PORT})?"
_LOGIN = "(?:[A-Za-z0-9._~-]+(?::[A-Za-z0-9._~-]+)?@)?"
_SCHEME = "[a-z][a-z0-9+.-]*"
_URI = (
    f"(?:{_SCHEME}://{_LOGIN}{_HOST}{_PATH}|(?:file|sqlite):///{_URL_CHAR}*{_PATH}"
    f"|(?:mailto|urn|tel|sms|data|geo|magnet|doi|arn|did):{_URL_CHAR}+{_PATH}){_QUERY}"
)
_RELATIVE = f"(?:[A-Za-z0-9._~-]+{_PATH}|/(?:{_URL_CHAR}+{_PATH})?)?{_QUERY}"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(letter: str) -> str:
    return f"(?:{letter}{{4}})*(?:{letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?"


_FORMATS = {
    "date": _DATE,
    "time": _CLOCK + _ZONE,
    "date-time": f"{_DATE}T{_CLOCK}{_ZONE}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|{_N}W)",
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "name-email": f"{_EMAIL}|[A-Za-z]{{1,30}}(?: [A-Za-z]{{1,30}}){{0,5}} <{_EMAIL}>",
    "hostname": rf"(?:{_LABEL}\.){{0,5}}{_LAST_LABEL}",
    "idn-hostname": rf"(?:{_LABEL}\.){{0,5}}{_LAST_LABEL}",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": f"{_IPV4_NETWORK}|{_IPV6_NETWORK}",
    "uuid": _uuid(),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "12345678"},
    **dict.fromkeys(("uri", "url", "iri", "multi-host-uri"), _URI),
    **dict.fromkeys(("uri-reference", "iri-reference"), f"{_URI}|{_RELATIVE}"),
    "uri-template": r"(?:[A-Za-z0-9._~!$&()*+,;=:@/?#-]|\{[+#./;?&]?\w+(?:,\w+)*\})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9]{{1,3}})(?:#|{_POINTER})",
    "base64": _base64("[A-Za-z0-9+/]"),
    "byte": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "fraction": r"-?[0-9]+(?:/[1-9][0-9]*|\.[0-9]+)?",
}
# Beside a pattern, which says best how the value is spelt. zod's times have no zone.
_BESIDE_A_PATTERN = {
    "time": f"{_MINUTE}(?::[0-5][0-9](?:\\.[0-9]+)?)?{_ZONE}?",
    "uri": f"{_SCHEME}:(?://{_LOGIN}{_HOST}{_PATH}|/?{_URL_CHAR}+{_PATH}|//{_PATH}){_QUERY}",
    "base64url": None,
}
# pydantic's HttpUrl differs from its other URLs only by this maxLength.
_HTTP_URL_LENGTH = 2083
_HTTP_URL = f"https?://{_LOGIN}{_HOST}{_PATH}{_QUERY}"


def format_regex(name: str, has_pattern: bool, most_length: float) -> str | None:
    """A format's regex, or None for one that only describes, such as `path` or `password`."""
    if has_pattern and name in _BESIDE_A_PATTERN:
        return _BESIDE_A_PATTERN[name]
    return _HTTP_URL if (name, most_length) == ("uri", _HTTP_URL_LENGTH) else _FORMATS.get(name)
