"""Works out a node's options from the environment that torchrun, or a person, has set."""

import ipaddress
import os
from collections.abc import Mapping
from typing import Any

# Rank 0 may start long after the others.
_JOIN_TIMEOUT_MS = 300_000


def launch_options(environment: Mapping[str, str], given: Mapping[str, Any]) -> dict[str, Any]:
    values = _values_of(environment)
    options = {"peers": values.get("HIVE_PEERS"), "secret": _secret(environment), **given}
    if "MASTER_ADDR" not in values:
        return options
    port = _port(values)
    host = values["MASTER_ADDR"].strip("[]")
    # Even on one machine, torchrun may give the host's public name, which would need a secret.
    if is_one_machine(environment) and not _trim(options["secret"]):
        host = "127.0.0.1"
    if _integer(values, "RANK", 0, 2**31 - 1) == 0:
        options.setdefault("listen", join_address(host if is_loopback(host) else "0.0.0.0", port))
    else:
        options["peers"] = ",".join(filter(None, [join_address(host, port), options["peers"]]))
    options.setdefault("join_timeout_ms", _JOIN_TIMEOUT_MS)
    return options


def is_one_machine(environment: Mapping[str, str]) -> bool:
    values = _values_of(environment)
    return values.get("LOCAL_WORLD_SIZE") == values.get("WORLD_SIZE", "")


def own_secret(environment: Mapping[str, str]) -> str:
    return _trim(_secret(environment))


def stated_port(environment: Mapping[str, str]) -> int:
    """0 if there is none."""
    values = _values_of(environment)
    return _integer(values, "HIVE_PORT", 1, 65535) if "HIVE_PORT" in values else 0


def _values_of(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: _trim(value) for name, value in environment.items() if _trim(value)}


def _trim(text: str) -> str:
    """As the library does. A bare strip() would take more."""
    return text.removeprefix("\ufeff").strip(" \t\r\n")


def _secret(environment: Mapping[str, str]) -> str:
    """Text that reaches the library as the variable's own bytes, in any locale."""
    return os.fsencode(environment.get("HIVE_SECRET", "")).decode(errors="surrogateescape")


def _integer(values: Mapping[str, str], name: str, least: int, most: int) -> int:
    text = values.get(name, "")
    if not text.isdecimal() or not least <= int(text) <= most:
        raise ValueError(f"with MASTER_ADDR, {name} must be from {least} to {most}, not {text!r}")
    return int(text)


def _port(values: Mapping[str, str]) -> int:
    """torchrun's own store holds MASTER_PORT."""
    if "HIVE_PORT" not in values and "MASTER_PORT" in values:
        return _integer(values, "MASTER_PORT", 1, 65534) + 1
    return _integer(values, "HIVE_PORT", 1, 65535)


def is_loopback(host: str) -> bool:
    """Looks nothing up: a machine's name may mean loopback to that machine alone."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
