# Checks that each section of hive.h uses only the functions of those before it, and that only the
# outside sections call the system. Experts may use the DHT and calls only as a user can.
# Its inputs are the symbols that hive.h imports, and hive.h.
# Every import counts as a system call unless it is known to be none.

BEGIN {
    outside = "^(posix|windows|address|socket_basics|posix_sockets|windows_sockets|sockets|" \
        "poller|uring_backend)$"
    harmless = "^(mem[a-z]+|str[a-z]+|v?snprintf|qsort|bsearch|malloc|free|abs|[hn]to[hn][ls]|" \
        "getauxval)$"
}

function complain(line, message) {
    printf "hive.h:%d: %s\n", line, message
    failed = 1
}

FILENAME == ARGV[1] {
    if ($1 !~ harmless) {
        system_call[$1] = 1
    }
    next
}

/^\/\/ PART / { part = $3 }
/^\/\/ >>/ { part_of[current + 1] = part }
/^\/\/ >>/ { section[++current] = substr($2, 3, length($2) - 3) }
!current { next }

{
    code = $0
    gsub(/'([^'\\]|\\.)'|"([^"\\]|\\.)*"|\/\/.*/, " ", code)

    # A definition starts in the first column, and meets a brace before any semicolon.
    if (code ~ /^[A-Za-z_]/ && match(code, /hivei?_[a-z0-9_]+\(/)) {
        declared = substr(code, RSTART, RLENGTH - 1)
    }
    if (declared && match(code, /[{;]/)) {
        if (substr(code, RSTART, 1) == "{") {
            if (!(declared in defined_in)) { # each system has its own of some
                defined_in[declared] = current
            }
        }
        declared = ""
    }

    gsub(/(\.|->)[A-Za-z_0-9]+/, " ", code) # fields
    while (match(code, /[A-Za-z_][A-Za-z_0-9]*/)) {
        word = substr(code, RSTART, RLENGTH)
        code = substr(code, RSTART + RLENGTH)
        if (!(word in first_section)) {
            first_section[word] = current
            first_line[word] = FNR
        }
        if (word == "_WIN32" && section[current] !~ outside && section[current] != "platform") {
            complain(FNR, section[current] " knows of Windows")
        }
        if (part == "Experts:" && word ~ /^hivei_/ && word in defined_in &&
            part_of[defined_in[word]] !~ /^(Base|Tensors|Node|Experts):/) {
            complain(FNR, section[current] " uses " word ", which is not public")
        }
        is_system = word in system_call || word ~ /^io_uring_/
        if (is_system && code ~ /^\(/ && section[current] !~ outside) {
            complain(FNR, section[current] " makes the system call " word)
        }
    }
}

END {
    for (word in defined_in) {
        if (first_section[word] < defined_in[word]) {
            complain(first_line[word], section[first_section[word]] " uses " word \
                " of the later section " section[defined_in[word]])
        }
    }
    exit failed || !current
}
