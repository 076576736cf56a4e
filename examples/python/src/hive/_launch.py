"""Works out a node's options from the environment that torchrun, or a person, has set."""

import ipaddress
from collections.abc import Mapping
from typing import Any

# Rank 0 may start long after the others.
_JOIN_TIMEOUT_MS = 300_000


def launch_options(environment: Mapping[str, str], given: Mapping[str, Any]) -> dict[str, Any]:
    values = {name: value.strip() for name, value in environment.items() if value.strip()}
    options = {"peers": values.get("HIVE_PEERS"), "secret": values.get("HIVE_SECRET"), **given}
    if "MASTER_ADDR" not in values:
        return options
    port = _port(values)
    host = values["MASTER_ADDR"].strip("[]")
    # Even on one machine, torchrun may give the host's public name, which would need a secret.
    one_machine = values.get("LOCAL_WORLD_SIZE") == values.get("WORLD_SIZE", "")
    if host.lower() == "localhost" or (one_machine and not options["secret"]):
        host = "127.0.0.1"
    if _integer(values, "RANK", 0, 2**31 - 1) == 0:
        options.setdefault("listen", _address(_interface(host), port))
    else:
        options["peers"] = ",".join(filter(None, [_address(host, port), options["peers"]]))
    options.setdefault("join_timeout_ms", _JOIN_TIMEOUT_MS)
    return options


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


def _interface(host: str) -> str:
    """A machine's name may mean loopback to itself, and its public address may be a NAT's."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return "0.0.0.0"
    if address.is_loopback:
        return host
    return "::" if address.version == 6 else "0.0.0.0"


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
