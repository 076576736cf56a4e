#!/bin/sh
# Uses every verb of the hive command as a person would, on loopback.
#
#   sh examples/command/test.sh build/hive    # build/donor must lie beside it
# shellcheck source=examples/common/processes.sh
. "$(dirname "$0")/../common/processes.sh"

[ $# -eq 1 ] || {
    echo "usage: $0 HIVE_PROGRAM" >&2
    exit 2
}
program=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
unset HIVE_SECRET
cd "$work"
checks=0

# This one also shows what the last command printed.
fail() {
    printf 'command/test.sh: %s\n' "$1" >&2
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

# contains FILE PATTERN
contains() {
    grep -Eq -- "$2" "$1" || fail "$last: $1 lacks $2"
}

# refuses EXIT_CODE PATTERN WORD...
refuses() {
    expected=$1 pattern=$2
    shift 2
    run "$expected" "$@"
    prints ''
    contains err "$pattern"
}

is_printable() {
    ! LC_ALL=C grep -q '[^ -~]' out err || fail "$last: a control character got through"
}

# start_node [OPTION]...: sets `node` to the process id, and `address`.
start_node() {
    rm -f first
    mkfifo first
    "$program" node "$@" >first 2>>log &
    node=$!
    keep "$node"
    read -r line <first || fail "hive node $*: $(cat log)"
    address=${line#listening on }
    case $address in 127.0.0.1:[1-9]*) ;; *) fail "hive node $*: the first line is $line" ;; esac
}

# ends EXIT_CODE PROCESS
ends() {
    reap "$2"
    [ "$status" -eq "$1" ] || fail "after $last: a process ended with $status, not $1"
}

# stop SIGNAL PROCESS [EXIT_CODE]
stop() {
    kill -s "$1" "$2"
    ends "${3:-0}" "$2"
}

# background NAME WORD...: starts hive, printing to the file NAME, and sets `child`.
background() {
    name=$1
    shift
    : >"$name"
    "$program" "$@" >>"$name" 2>&1 &
    child=$!
    keep "$child"
}

# await_text FILE PATTERN
await_text() {
    tries=0
    until grep -Eq -- "$2" "$1"; do
        [ $((tries += 1)) -lt 1500 ] || fail "$1 never held $2: $(cat "$1")"
        sleep 0.02
    done
}

same() {
    cmp -s "$1" "$2" || fail "$last: $1 differs from $2"
}

# repeat COUNT CHARACTER
repeat() {
    head -c "$1" /dev/zero | tr '\0' "$2"
}

escape=$(printf '\033')

# -- The command line --

for verb in node put get peers doctor progress pull average keygen secret; do
    run 0 --help
    contains out "^  $verb "
    run 0 "$verb" --help
    contains out "^usage: hive $verb"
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
for verb in node doctor average; do
    run 0 "$verb" --help
    contains out '^  --map-port '
done
refuses 2 'no option --map-port' get key --map-port

# -- Secrets and keys --

run 0 secret
contains out '^[0-9a-f]{64}$'
mv out secret
secret=$(cat secret)
run 0 secret
[ "$(cat out)" != "$secret" ] || fail "two secrets are the same"
if "$program" secret >/dev/full 2>err; then
    fail "a full disk went unnoticed"
fi

run 0 keygen
contains out '^[0-9a-f]{64}$'
writer=$(cat out)
[ -n "$(find identity.pem -perm 600)" ] || fail "others can read the key"
refuses 1 exists keygen identity.pem
run 0 keygen --show
prints "$writer"
refuses 1 absent.pem keygen --show absent.pem
run 0 keygen node.pem
node_id=$(cat out)

# -- A swarm of three --

start_node --secret-file secret --identity node.pem --assist one --assist two --relay-rate 0.01
first=$node
export HIVE_PEERS="$address" HIVE_SECRET="$secret"
start_node
second=$node
start_node --listen 127.0.0.1:0 --verbose
third=$node third_address=$address
refuses 1 'another program has that port' node --listen "$address"
refuses 2 . node --assist ''
refuses 2 'from 0.01 to 4000' node --assist one --relay-rate 0
refuses 2 'needs --assist' node --relay-rate 5

# A node prints its address before it has joined.
tries=0
until run 0 peers && [ "$(wc -l <out)" -eq 3 ]; do
    [ $((tries += 1)) -lt 500 ] || fail "the three nodes did not meet"
done
contains out "^$node_id  $HIVE_PEERS  [0-9.]+ ms$"

# A put doesn't wait for a node that is slow, as one may be on a busy machine.
tries=0
until run 0 put greeting hello && [ "$(cat out)" = 'stored on 3 peers' ]; do
    [ $((tries += 1)) -lt 20 ] || fail "no put reached the three nodes"
done
run 0 get greeting --peers=" $third_address "
prints '"hello"'
run 0 put greeting --ttl ' 100 ' --identity identity.pem -- --again
run 0 get greeting --verbose
contains out "^\\{\"writer\":\"$writer\",\"time_left_ms\":[0-9]{5,6},\"value\":\"--again\"\\}$"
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
contains out 'udp +FAILED: .*different secret'
contains out '^next +give .* the same secret'
for form in '%s' '%s\r\n' '  %s \t\n\n' '\357\273\277%s\r\n'; do
    # shellcheck disable=SC2059
    printf "$form" "$secret" >saved
    run 0 get greeting --secret-file saved
done

# A file is the same secret in --secret-file and in HIVE_SECRET.
mark='\0357\0273\0277'
for text in "${mark}one\r\n" 'one\r\ntwo\r\n' 'one\rtwo\n' "$mark$mark\0377 one\f\n"; do
    printf %b "$text" >saved
    start_node --secret-file saved --peers ''
    HIVE_SECRET=$(cat saved)
    run 0 put key text --peers "$address"
    stop TERM "$node"
done
for text in "$mark" ' \t\r\n' "$mark\r\n"; do
    printf %b "$text" >saved
    refuses 1 'is empty' get key --secret-file saved
    HIVE_SECRET=$(cat saved)
    refuses 2 'set --secret-file, or --open-swarm' node --listen 0.0.0.0:0
done
HIVE_SECRET=$secret

# -- The doctor, and nodes that leave --

run 0 doctor
contains out '^backend +(epoll|io_uring|kqueue)$'
contains out '^simd +[a-z]'
contains out 'udp +ok: .* ms$'
contains out 'tcp +ok'
contains out '^dial-back +ok.*no NAT'
contains out '^peer +127'
contains out '^next +nothing$'

stop INT "$third"
run 0 peers
[ "$(wc -l <out)" -eq 2 ] || fail "a client or a stopped node is listed"
run 1 doctor --peers "$HIVE_PEERS,$third_address"
contains out 'udp +FAILED: .*does not answer'
contains out 'tcp +FAILED: .*refused'
contains out '^next +check the address of the seed'
contains out '^dial-back +ok'
run 1 doctor --announce "$third_address"
contains out '^dial-back +FAILED: .*--announce'
refuses 1 "$third_address" get greeting --peers "$third_address" --timeout 0.2
stop TERM "$first"
stop TERM "$second"

# -- An allow list --

unset HIVE_PEERS
printf '\357\273\277# our peers\r\n\r\n  %s  # a laptop\r\n' "$(echo "$writer" | tr a-f A-F)" >allowed
start_node --allow allowed
run 0 put key text --peers "$address" --identity identity.pem
refuses 1 --allow get key --peers "$address" --timeout 0.5
refuses 1 --allow get key --peers "$address" --timeout 0.5 --identity identity.pem --allow allowed
stop TERM "$node"
refuses 1 'lists no id' node --allow /dev/null
echo "${writer}0" >>allowed
refuses 1 'allowed, line 4' node --allow allowed

# -- Progress --

start_node
seed=$node
export HIVE_PEERS="$address"

# report KEY_FILE STEP SAMPLES SPEED CLIENT: a trainer's record, from msgpack in octal escapes.
report() {
    {
        printf '\210\247peer_id\304\040%s\244time\0\261target_batch_size\144' "$(repeat 32 x)"
        printf '\247metrics\221\223\244loss\313\100\04\0\0\0\0\0\0\1'
        printf '\245epoch%b\263samples_accumulated%b' "$2" "$3"
        printf '\262samples_per_second%b\253client_mode%b' "$4" "$5"
    } >value
    run 0 put run_progress --msgpack value --owned --identity "$1"
}

refuses 1 'nobody trains the run "run"' progress run
refuses 1 'limit is 128' progress "$(repeat 129 r)" --watch
background table progress run --watch
table=$child
await_text table '^nobody trains'
report identity.pem '\07' '\012' '\04' '\0302'
report node.pem '\07' '\024' '\06' '\0303'
run 0 put run_progress "${escape}[2J" --owned --identity stranger.pem
run 0 progress run
is_printable
contains out '^step 7: 2 peers, 30 of 100 samples, 10.0 samples/s, next step in 7.0 s, loss 2.5$'
contains out "^$(echo "$writer" | cut -c -16) +7 +10 +4.0 +0.0 s  node$"
contains out "^$(echo "$node_id" | cut -c -16) +7 +20 +6.0 +0.0 s  client$"
run 0 progress run --json
one="{\"id\":\"$writer\",\"step\":7,\"samples\":10,\"samples_per_second\":4,\"client\":false"
two="{\"id\":\"$node_id\",\"step\":7,\"samples\":20,\"samples_per_second\":6,\"client\":true"
peers=$(printf '%s,"age_ms":0}\n' "$one" "$two" | LC_ALL=C sort | paste -sd , -)
totals='"step":7,"samples":30,"target_batch_size":100,"samples_per_second":10,"next_step_ms":7000'
prints "{$totals,\"metrics\":{\"loss\":2.5},\"peers\":[$peers]}"
await_text table '^step 7: 2 peers'
stop INT "$table"
"$program" progress other --watch --json 2>err | head -n 1 >out
contains out '"next_step_ms":null,"metrics":\{\},"peers":\[\]\}$'

# -- Averaging checkpoints --

# checkpoint FILE HEADER DATA: as hive writes one. HEADER has ' for ", and DATA octal escapes.
checkpoint() {
    size=$(((${#2} + 7) / 8 * 8))
    printf '%b' "$(printf '\\0%o' $((size % 256)) $((size / 256)) 0 0 0 0 0 0)" >"$1"
    printf "%-${size}s" "$2" | tr "'" '"' >>"$1"
    printf '%b' "$3" >>"$1"
}

# entry NAME DTYPE SHAPE OFFSETS
entry() {
    printf "'%s':{'dtype':'%s','shape':[%s],'data_offsets':[%s]}" "$@"
}

# As f32.
one='\0\0\0200\077' two='\0\0\0\0100' four='\0\0\0200\0100' five='\0\0\0240\0100'
eight='\0\0\0\0101' ten='\0\0\040\0101' nan='\0\0\0300\0177'

step=$(entry step U8 '' 8,9)
forward="{'__metadata__':{'by':'a'},$(entry w F32 1 0,4),$(entry b F32 '' 4,8),$step}"
backward="{$step,$(entry b F32 '' 0,4),$(entry w F32 1 4,8)}"
checkpoint a "$forward" "$one${two}a"
checkpoint b "$backward" "$ten${five}b"
checkpoint a.expected "$forward" "$four${eight}a"
checkpoint b.expected "$backward" "$eight${four}b"
checkpoint poisoned "$forward" "$one${nan}a"
checkpoint wider "{$(entry b F32 '' 0,4),$(entry w F32 2 4,12)}" "$one$one$one"
checkpoint counts "{$(entry step U8 '' 0,1)}" 1

refuses 2 '--output FILE is missing' average a --name n --group-size 2
refuses 2 '--name NAME is missing' average a -o mean --group-size 2
refuses 2 '--group-size N is missing' average a -o mean --name n
refuses 2 'from 1 to 256' average a -o mean --name n --group-size 257
refuses 2 'whole number' average a -o mean --name n --group-size 2.5
refuses 2 name average a -o mean --name '' --group-size 2
set -- --name n --group-size 2
for weight in -1 inf nan '' 1x; do
    refuses 2 'a number from 0 to' average a -o mean "$@" --weight "$weight"
done
refuses 2 'must be none, bf16' average a -o mean "$@" --codec 8-bits
refuses 1 "can't load absent: No such file" average absent -o mean "$@"
refuses 1 'not safetensors' average identity.pem -o mean "$@"
head -c 100 a >short
refuses 1 truncated average short -o mean "$@"
refuses 1 'no f32, f16, bf16 or f64 tensor' average counts -o mean "$@"
refuses 1 'no such folder' average a -o absent/mean "$@"

background other_peer average b -o b.mean "$@" --weight 3
run 0 average a -o a.mean "$@"
ends 0 "$child"
same a.mean a.expected
same b.mean b.expected
contains out '^averaged 2 tensors over 2 peers, and kept 1 unchanged$'
contains other_peer "^$(grep '^sha256 ' out)$"
contains err '^\[#{24}\] 100%  [0-9]+ B of'

# A weight of 0 receives, also in place. The codec loses nothing of a single value.
cp a a.mean
background other_peer average b.expected -o b.mean "$@" --codec bf16
run 0 average a.mean --output a.mean "$@" --weight 0 --codec ' BF16 '
ends 0 "$child"
same a.mean a.expected

# After each of these failures, the output is as it was.
background other_peer average b -o b.mean "$@" --weight 0
run 1 average a -o a.mean "$@" --weight 0
ends 1 "$child"
contains err 'every peer has --weight 0'

refuses 1 '"b"\) holds a NaN' average poisoned -o a.mean "$@"

background other_peer average b -o b.mean "$@"
await_text other_peer 'waiting up to 600 s'
stop INT "$child" 1
contains other_peer cancelled

# Of two that differ, either may be the one that leaves, and the other waits on.
background both average b -o b.mean "$@"
first=$child
background both average wider -o a.mean "$@"
await_text both '"w"\) is [12] f32.* but [12] f32'
kill "$first" "$child" 2>/dev/null || true
ends 1 "$first"
ends 1 "$child"

background other_peer average b -o b.mean --name n --group-size 3 --wait 0.5
run 1 average a -o a.mean --name n --group-size 3 --wait 0.5
ends 1 "$child"
contains err 'no group of 3'

checkpoint large "{$(entry w F32 1000000 0,4000000)}" ''
repeat 4000000 x >>large
(
    ulimit -f 100
    refuses 1 "can't save a.mean: File too large" average large -o a.mean "$@"
)
same a.mean a.expected
same b.mean b.expected

# -- What can't be averaged --

# with_tensor FILE W NAME DTYPE SHAPE DATA: the f32 w, and one more tensor. The wider comes first.
with_tensor() {
    bytes=$(printf '%b' "$6" | wc -c)
    case $4 in
    ?64) checkpoint "$1" "{$(entry w F32 1 "$bytes,$((bytes + 4))"),$(entry "$3" "$4" "$5" "0,$bytes")}" "$6$2" ;;
    *) checkpoint "$1" "{$(entry w F32 1 0,4),$(entry "$3" "$4" "$5" "4,$((bytes + 4))")}" "$2$6" ;;
    esac
}

# average_two EXIT_CODE [OPTION]...: the files left and right. The options are for the right one.
average_two() {
    wanted=$1
    shift
    rm -f left.mean right.mean
    background other_peer average left -o left.mean --name n --group-size 2 --wait 30
    run "$wanted" average right -o right.mean --name n --group-size 2 --wait 30 "$@"
    ends "$wanted" "$child"
}

# passes NAME DTYPE SHAPE LEFT RIGHT: each keeps its own tensor beside the mean of w.
passes() {
    with_tensor left "$two" "$1" "$2" "$3" "$4"
    with_tensor right "$eight" "$1" "$2" "$3" "$5"
    with_tensor left.expected "$five" "$1" "$2" "$3" "$4"
    with_tensor right.expected "$five" "$1" "$2" "$3" "$5"
    average_two 0
    same left.mean left.expected
    same right.mean right.expected
}

# both_refuse LEFT_PATTERN RIGHT_PATTERN [OPTION]...
both_refuse() {
    left_pattern=$1 right_pattern=$2
    shift 2
    average_two 1 "$@"
    contains other_peer "$left_pattern"
    contains err "$right_pattern"
    ! grep -q '"w"' other_peer err || fail "$last: a tensor that is the same was named"
    [ -z "$(find . -name 'left.mean*' -o -name 'right.mean*')" ] || fail "$last: a file was written"
}

# differs NAME DTYPE SHAPE LEFT RIGHT [OPTION]...
differs() {
    with_tensor left "$two" "$1" "$2" "$3" "$4"
    with_tensor right "$eight" "$1" "$2" "$3" "$5"
    reason="\"$1\" differs between the files, and is [a-z0-9_]+, which can't be averaged"
    shift 5
    both_refuse "$reason" "$reason" "$@"
}

passes packed I8 2 ab ab
passes num_batches_tracked I64 '' 00000001 00000002
differs packed I8 2 ab ac
differs packed I32 2 00000001 00000002 --weight 0
differs packed F8_E4M3 '' a b
differs mask BOOL '' '\0' '\01'
differs fc.zero_point I32 '' 0001 0002
with_tensor left "$two" packed I8 2 ab
with_tensor right "$two" packed U8 2 ab
both_refuse '"packed" differs' '"packed" differs'
with_tensor right "$two" packed I8 1,2 ab
both_refuse '"packed" differs' '"packed" differs'

# The two that agree are told too.
background second average left -o left.mean --name n --group-size 3
first=$child
background other_peer average left -o left.mean --name n --group-size 3 --weight 1e15
run 1 average right -o right.mean --name n --group-size 3
ends 1 "$first"
ends 1 "$child"
for file in second other_peer err; do
    contains "$file" '"packed" differs'
    ! grep -q '"w"' "$file" || fail "$last: a tensor that is the same was named"
done

plus='\0\0\0200\0177' minus='\0\0\0200\0377'
passes mask F32 2 "$plus$minus" "$plus$minus"
passes mask F16 3 '\0\0374\0\0174\0377\0173' '\0\0374\0\0174\0377\0173'
passes mask BF16 3 '\0200\0377\0200\0177\0\0174' '\0200\0377\0200\0177\0\0174'
passes mask F64 '' '\0\0\0\0\0\0\0360\0377' '\0\0\0\0\0\0\0360\0377'
with_tensor left "$two" mask F32 2 "$minus$two"
with_tensor right "$eight" mask F32 2 "$minus$eight"
with_tensor left.expected "$five" mask F32 2 "$minus$five"
average_two 0
same left.mean left.expected
for values in "$plus$two" "$two$minus"; do
    with_tensor right "$two" mask F32 2 "$values"
    both_refuse '"mask" holds infinities that are not' '"mask" holds infinities that are not'
done
with_tensor right "$two" mask F32 2 "$two$two"
both_refuse '"mask" holds infinities that are not' '"mask" holds an infinity in another'

# -- Plain weights --

# with_metadata FILE HEX: msgpack beside a w that holds an infinity.
with_metadata() {
    checkpoint "$1" "{'__metadata__':{'hive.msgpack':'$2'},$(entry w F32 2 0,8)}" "$one$minus"
}

# {"hive.run": 1, "step": 7, "hive.hash": 2, "hive.lineage": 3}, and {"step": 7}
hive=686976652e
with_metadata trained "84a8${hive}72756e01a47374657007a9${hive}6861736802ac${hive}6c696e6561676503"
with_metadata plain.expected 81a47374657007
run 0 average trained -o plain --group-size 1
contains out '^averaged 1 tensor over 1 peer, and kept 0 unchanged$'
same plain plain.expected
cp trained left
cp trained right
average_two 0
same left.mean plain.expected
with_metadata listed 920102
run 0 average listed -o plain --group-size 1
same plain listed
refuses 1 'every peer has --weight 0' average trained -o plain --group-size 1 --weight 0

refuses 1 'nobody serves an expert of "grid"' experts grid

# -- Pulling --

refuses 2 '--output FILE is missing' pull run
refuses 1 'no such folder' pull run -o absent/pulled
refuses 1 'none available' pull run -o pulled

for file in a large; do
    "${program%/*}/donor" "$file" "$file" >>log 2>&1 &
    donor=$!
    keep "$donor"
    tries=0
    until "$program" pull "$file" -o pulled >out 2>err; do
        [ $((tries += 1)) -lt 500 ] || fail "the donor never shared $file: $(cat log)"
    done
    same pulled "$file"
    [ "$file" = large ] || stop TERM "$donor" 143
done
run 0 pull large -o pulled
contains out "^sha256 b125c9a74229a20076e418798b2067389b2150e389e5738e07fbf05afb4deef6$"
contains err '100%  4.0 MB of 4.0 MB'
(
    ulimit -f 100
    refuses 1 "can't save a.mean: File too large" pull large -o a.mean
)
same a.mean a.expected
[ -z "$(find . -name '*.tmp')" ] || fail "a temporary file was left behind"
stop TERM "$donor" 143
stop TERM "$seed"

echo "command/test.sh: $checks commands did as expected"
