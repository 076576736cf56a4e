#!/bin/sh
# Uses every verb of the hive command as a person would, on loopback.
#
#   sh examples/hive_test.sh build/hive
set -eu

[ $# -eq 1 ] || {
    echo "usage: $0 HIVE_PROGRAM" >&2
    exit 2
}
program=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
unset HIVE_PEERS HIVE_SECRET
work=$(mktemp -d)
cd "$work"
running=' ' # the children that have not been waited for, each followed by a space
checks=0

finish() {
    for child in $running; do
        kill -KILL "$child" 2>/dev/null || true
    done
    wait
    rm -r "$work"
}
trap finish EXIT
trap 'exit 130' HUP INT TERM PIPE

fail() {
    printf 'hive_test: %s\n' "$1" >&2
    head -c 2000 out err >&2
    exit 1
}

# run EXIT_CODE WORD...: leaves what was printed in the files out and err.
run() {
    expected=$1
    shift
    last=$(printf 'hive %.200s' "$*")
    code=0
    "$program" "$@" >out 2>err || code=$?
    [ "$code" -eq "$expected" ] || fail "$last: the exit code is $code, not $expected"
    checks=$((checks + 1))
}

prints() {
    [ "$(cat out)" = "$1" ] || fail "$last: stdout is not $1"
}

# holds FILE PATTERN
holds() {
    grep -Eq -- "$2" "$1" || fail "$last: $1 lacks $2"
}

# refuses EXIT_CODE PATTERN WORD...
refuses() {
    expected=$1 pattern=$2
    shift 2
    run "$expected" "$@"
    prints ''
    holds err "$pattern"
}

is_printable() {
    ! LC_ALL=C grep -q '[^ -~]' out err || fail "$last: a control character got through"
}

# start [OPTION]...: sets `node` to the process id, and `address`.
start() {
    rm -f first
    mkfifo first
    "$program" node "$@" >first 2>>log &
    node=$!
    running="$running$node "
    read -r line <first || fail "hive node $*: $(cat log)"
    address=${line#listening on }
    case $address in 127.0.0.1:[1-9]*) ;; *) fail "hive node $*: the first line is $line" ;; esac
}

# stop SIGNAL PROCESS
stop() {
    kill -s "$1" "$2"
    code=0
    wait "$2" || code=$?
    running="${running%% "$2" *} ${running#* "$2" }"
    [ "$code" -eq 0 ] || fail "after SIG$1, hive node ended with $code"
}

# repeat COUNT CHARACTER
repeat() {
    head -c "$1" /dev/zero | tr '\0' "$2"
}

escape=$(printf '\033')

# -- The command line --

for verb in node put get peers doctor keygen secret; do
    run 0 --help
    holds out "^  $verb "
    run 0 "$verb" --help
    holds out "^usage: hive $verb"
    refuses 2 'no option --wrong' "$verb" --wrong
done
run 0 --version
refuses 2 usage
refuses 2 'not a verb' "fly${escape}[2J"
is_printable
refuses 2 'usage: hive get KEY' get
refuses 2 'too many' get one two
refuses 2 HIVE_PEERS get key
refuses 2 'needs a value' get key --peers
refuses 2 'takes no value' get key --verbose=no
refuses 2 twice get key --subkey a --subkey b
refuses 2 port get key --peers 127.0.0.1
refuses 2 'either TEXT or' put key
refuses 2 'either TEXT or' put key text --msgpack file
refuses 2 'needs --identity' put key text --owned
for ttl in 0 -1 nan 5m '' 31622401; do
    refuses 2 'from 0.001 to 31622400' put key text --ttl "$ttl"
done
refuses 2 'set --secret-file, or --open-swarm' node --listen 0.0.0.0:0

# -- Secrets and keys --

run 0 secret
holds out '^[0-9a-f]{64}$'
mv out secret
secret=$(cat secret)
run 0 secret
[ "$(cat out)" != "$secret" ] || fail "two secrets are the same"
if "$program" secret >/dev/full 2>err; then
    fail "a full disk went unnoticed"
fi

run 0 keygen
holds out '^[0-9a-f]{64}$'
writer=$(cat out)
[ -n "$(find identity.pem -perm 600)" ] || fail "others can read the key"
refuses 1 exists keygen identity.pem
run 0 keygen --show
prints "$writer"
refuses 1 absent.pem keygen --show absent.pem
run 0 keygen node.pem
node_id=$(cat out)

# -- A swarm of three --

start --secret-file secret --identity node.pem --assist one --assist two
first=$node
export HIVE_PEERS="$address" HIVE_SECRET="$secret"
start
second=$node
start --listen 127.0.0.1:0 --verbose
third=$node third_address=$address
refuses 1 'another program has that port' node --listen "$address"
refuses 2 . node --assist ''

# A node prints its address before it has joined.
tries=0
until run 0 peers && [ "$(wc -l <out)" -eq 3 ]; do
    [ $((tries += 1)) -lt 500 ] || fail "the three nodes did not meet"
done
holds out "^$node_id  $HIVE_PEERS  [0-9.]+ ms$"

run 0 put greeting hello
prints 'stored on 3 peers'
run 0 get greeting --peers=" $third_address "
prints '"hello"'
run 0 put greeting --ttl ' 100 ' --identity identity.pem -- --again
run 0 get greeting --verbose
holds out "^\\{\"writer\":\"$writer\",\"time_left_ms\":[0-9]{5,6},\"value\":\"--again\"\\}$"
refuses 1 absent get absent

run 0 put brief gone --ttl 0.05
tries=0
while "$program" get brief >out 2>err; do
    [ $((tries += 1)) -lt 500 ] || fail "a record outlived its --ttl"
done

printf '\202\241a\001\241b\222\303\300' >value
run 0 put packed --msgpack value
run 0 put packed --subkey piped --msgpack - <value
run 0 get packed --subkey piped
prints '{"a":1,"b":[true,null]}'
refuses 1 'no subkey' get packed --subkey absent

run 0 put table 1 --subkey a
run 0 get table
prints '{"a":"1"}'
run 0 put table plain
run 0 put table mine --owned --identity identity.pem
run 0 put table forged --subkey "\$$writer"
run 0 get table
prints "{\"\$value\":\"plain\",\"\$\$$writer\":\"forged\",\"a\":\"1\",\"\$$writer\":\"mine\"}"

run 0 put hostile "$(printf '\033[2J"\n\302\233\377')" --subkey "$escape]0;\""
run 0 get hostile
is_printable
prints '{"\u001b]0;\"":"\u001b[2J\"\n\u009b\ufffd"}'
refuses 1 . get "absent${escape}[2J"
is_printable

# -- Limits and bad files --

run 0 put "$(repeat 1024 k)" "$(repeat 65533 v)"
run 0 get "$(repeat 1024 k)"
prints "\"$(repeat 65533 v)\""
refuses 1 'limit is 65536' put key "$(repeat 65534 v)"
refuses 1 'limit is 1024' put "$(repeat 1025 k)" text
refuses 1 'limit is 1024' put key text --subkey "$(repeat 1025 s)"
refuses 1 'limit of 65536' put key --msgpack /dev/zero
refuses 1 'not one MessagePack value' put key --msgpack /dev/null
refuses 1 'not one MessagePack value' put key --msgpack secret
refuses 1 "can't read absent" put key --msgpack absent
refuses 1 "can't read \\." get key --secret-file .
refuses 1 'is empty' get key --secret-file /dev/null
refuses 1 'limit of 65536' get key --secret-file /dev/zero
printf 'a\000b\000' >wide
refuses 1 UTF-8 get key --secret-file wide

HIVE_SECRET=wrong
refuses 1 'different secret' get greeting --timeout 0.5
run 1 doctor
holds out 'udp +FAILED: .*different secret'
for form in '%s' '%s\r\n' '  %s \t\n\n' '\357\273\277%s\r\n'; do
    # shellcheck disable=SC2059
    printf "$form" "$secret" >saved
    run 0 get greeting --secret-file saved
done
HIVE_SECRET=$secret

# -- The doctor, and nodes that leave --

run 0 doctor
holds out '^backend +(epoll|io_uring|kqueue)$'
holds out '^simd +[a-z]'
holds out '^buffers +[0-9]+ MiB: at most [0-9]+ Mbit/s'
holds out 'udp +ok: .* ms$'
holds out 'tcp +ok'
holds out '^dial-back +ok'

stop INT "$third"
run 0 peers
[ "$(wc -l <out)" -eq 2 ] || fail "a client or a stopped node is listed"
run 1 doctor --peers "$HIVE_PEERS,$third_address"
holds out 'udp +FAILED: .*does not answer'
holds out 'tcp +FAILED: .*refused'
holds out '^dial-back +ok'
run 1 doctor --announce "$third_address"
holds out '^dial-back +FAILED: .*--announce'
refuses 1 "$third_address" get greeting --peers "$third_address" --timeout 0.2
stop TERM "$first"
stop TERM "$second"

# -- An allow list --

unset HIVE_PEERS
printf '# the team\r\n\r\n  %s  # a laptop\r\n' "$(echo "$writer" | tr a-f A-F)" >allowed
start --allow allowed
run 0 put key text --peers "$address" --identity identity.pem
refuses 1 --allow get key --peers "$address" --timeout 0.5
refuses 1 --allow get key --peers "$address" --timeout 0.5 --identity identity.pem --allow allowed
stop TERM "$node"
refuses 1 'lists no id' node --allow /dev/null
echo "${writer}0" >>allowed
refuses 1 'allowed, line 4' node --allow allowed

echo "hive_test: $checks commands did as expected"
