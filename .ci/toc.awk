# Lists the parts and sections of hive.h, and their sizes. With check=1, it instead fails unless the
# manual's map names the same ones in the same order.

/^\/\/ A MAP/ { in_map = 1 }
in_map && /^\/\/   [A-Z]/ { listed[++listed_count] = $2 }
in_map && /^\/\/     +[a-z]/ {
    for (i = 2; i <= NF; i++) {
        listed[++listed_count] = $i
    }
}
listed_count && $0 == "//" { in_map = 0 }

/^\/\/ (>>|PART )/ {
    colon = index($0, ":")
    is_part[++count] = /^\/\/ PART/
    first = is_part[count] ? 9 : 6
    name[count] = substr($0, first, colon - first)
    job[count] = substr($0, colon + 2)
    start[count] = NR
}

# The lines up to the next entry, or for a part up to the next part.
function size_of(entry,    end) {
    for (end = entry + 1; end <= count && is_part[entry] && !is_part[end]; end++) {
    }
    return start[end] - start[entry]
}

END {
    if (check) {
        for (i = 1; i <= count || i <= listed_count; i++) {
            if (name[i] != listed[i]) {
                printf "hive.h: banner %d is \"%s\", but the map has \"%s\"\n", i, name[i], listed[i]
                exit 1
            }
        }
        exit !count
    }
    start[count + 1] = NR + 1
    printf "%6s %6s\n", "line", "lines"
    printf "%6d %6d  %s\n", 1, start[1] - 1, "The manual and the API"
    for (i = 1; i <= count; i++) {
        printf is_part[i] ? "\n%6d %6d  %s: %s\n" : "%6d %6d    %-20s %s\n",
            start[i], size_of(i), name[i], job[i]
    }
}
