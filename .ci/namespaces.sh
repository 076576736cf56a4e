# shellcheck shell=sh
# Builds a closed internet of hosts and routers, each a network namespace. Source it from the
# repository's root, in new network, mount and PID namespaces: the first is the backbone, and
# all that is made here ends with them.
mount -t tmpfs scene /run
export TMPDIR=/run
. examples/common/processes.sh
echo 1 >/proc/sys/net/ipv4/ip_forward

# This one also shows how each log ends.
fail() {
    echo "FAILED: $1"
    tail -v -n 12 "$work"/*.log || true
    exit 1
}
trap 'fail "it ran out of time"' TERM

# on HOST COMMAND...
on() {
    ip netns exec "$@"
}

# start_on HOST NAME COMMAND...: as `start`, with stderr too. NAME ends in .log.
start_on() {
    host=$1 peer=$2
    shift 2
    : >"$work/$peer"
    ip netns exec "$host" "$@" >>"$work/$peer" 2>&1 &
    keep "$peer"
}

now_ms() {
    date +%s%3N
}

# within SECONDS COMMAND...: whether it succeeds by then. Sets $waited_ms.
within() {
    since=$(now_ms) limit_ms=$(($1 * 1000))
    shift
    until "$@"; do
        [ $(($(now_ms) - since)) -lt "$limit_ms" ] || return 1
        sleep 0.05
    done
    # shellcheck disable=SC2034 # for the caller
    waited_ms=$(($(now_ms) - since))
}

# traffic HOST rx|tx: the bytes that it has received or sent.
traffic() {
    on "$1" cat "/sys/class/net/uplink/statistics/$2_bytes"
}

# add_host NAME NETWORK [ROUTER]: the host is NETWORK.2 on its interface `uplink`. Its gateway, the
# router or else the backbone, is NETWORK.1 on an interface that is named after the host.
add_host() {
    gateway="ip${3:+ -netns $3}"
    ip netns add "$1"
    $gateway link add name "$1" type veth peer name uplink netns "$1"
    $gateway address add "$2.1/24" dev "$1"
    $gateway link set dev "$1" up
    ip -netns "$1" -batch - <<END
link set dev lo up
address add $2.2/24 dev uplink
link set dev uplink up
route add default via $2.1
END
}

# add_router NAME NETWORK: its outside address is NETWORK.2.
add_router() {
    add_host "$1" "$2"
    on "$1" sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'
}

# add_home NAME NETWORK [MASQUERADE_FLAG]: a host behind NAME-router, which drops strangers'
# packets. All homes have the same private address, as real ones often do. The three empty chains
# are where miniupnpd puts its rules.
add_home() {
    add_router "$1-router" "$2"
    add_host "$1" 192.168.0 "$1-router"
    on "$1-router" nft -f - <<END
table inet filter {
    chain miniupnpd {
    }
    chain prerouting_miniupnpd {
    }
    chain postrouting_miniupnpd {
    }
    chain arriving {
        type nat hook prerouting priority dstnat
        jump prerouting_miniupnpd
    }
    chain leaving {
        type nat hook postrouting priority srcnat
        jump postrouting_miniupnpd
        oifname uplink masquerade ${3:-}
    }
    chain to_router {
        type filter hook input priority filter; policy drop
        iifname != uplink accept
        ct state established,related accept
    }
    chain forwarded {
        type filter hook forward priority filter; policy drop
        ct state established,related accept
        iifname != uplink ct state new accept
        jump miniupnpd
    }
}
END
}

# add_cloud_vm NAME NETWORK: a host that knows only a private address, and is NETWORK.2 to others.
add_cloud_vm() {
    add_router "$1-router" "$2"
    add_host "$1" 10.0.0 "$1-router"
    on "$1-router" nft -f - <<END
table ip cloud {
    chain arriving {
        type nat hook prerouting priority dstnat
        iifname uplink dnat to 10.0.0.2
    }
    chain leaving {
        type nat hook postrouting priority srcnat
        oifname uplink snat to $2.2
    }
}
END
}

# limit_upload HOME RATE
limit_upload() {
    tc -netns "$1-router" qdisc add dev uplink root tbf rate "$2" burst 128kb latency 50ms
}

# start_miniupnpd HOME pcp|nat-pmp SECONDS: its router maps ports for that long, by that protocol
# alone. The first byte of a request is 2 in PCP, and 0 in NAT-PMP.
start_miniupnpd() {
    other_version=0
    [ "$2" = pcp ] || other_version=2
    # max_lifetime holds only for PCP, so the lifetime in a NAT-PMP request is cut on its way in.
    on "$1-router" nft -f - <<END
table ip requests {
    chain arriving {
        type filter hook prerouting priority raw
        udp dport 5351 @th,64,8 $other_version drop
        udp dport 5351 @th,64,8 0 @th,128,32 > $3 @th,128,32 set $3 udp checksum set 0
    }
}
END
    cat >"$work/miniupnpd.conf" <<END
ext_ifname=uplink
listening_ip=$1
ipv6_disable=yes
enable_upnp=no
enable_natpmp=yes
min_lifetime=1
max_lifetime=$3
uuid=00000000-0000-0000-0000-000000000001
END
    start_on "$1-router" router.log build/check/miniupnpd -d -f "$work/miniupnpd.conf"
    await_line router.log 'Listening for NAT-PMP/PCP'
}

# mappings HOME PORT: the outside port of each of the router's mappings to that one.
mappings() {
    on "$1-router" nft list chain inet filter prerouting_miniupnpd |
        sed -n "s/.* dport \([0-9]*\) dnat .*:$2\$/\1/p"
}

# has_mappings HOME PORT COUNT
has_mappings() {
    [ "$(mappings "$1" "$2" | wc -l)" -eq "$3" ]
}
