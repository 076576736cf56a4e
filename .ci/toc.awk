# Lists the sections of hive.h and their sizes. With check=1, it instead fails unless the manual
# names the same sections in the same order, as "//   name   description" under "// SECTIONS".

/^\/\/ SECTIONS/ { in_contents = 1; next }
in_contents && /^\/\/   [a-z]/ { listed[++listed_count] = $2; next }
listed_count { in_contents = 0 }

/^\/\/ >>/ {
    colon = index($0, ":")
    name[++count] = substr($0, 6, colon - 6)
    job[count] = substr($0, colon + 2)
    start[count] = NR
}

END {
    if (check) {
        for (i = 1; i <= count || i <= listed_count; i++) {
            if (name[i] != listed[i]) {
                printf "hive.h: section %d is \"%s\", but the manual lists \"%s\"\n",
                    i, name[i], listed[i]
                exit 1
            }
        }
        exit !count
    }
    start[count + 1] = NR + 1
    printf "%6s %6s  %s\n", "line", "lines", "section"
    printf "%6d %6d  %s\n", 1, start[1] - 1, "the manual and the API"
    for (i = 1; i <= count; i++) {
        printf "%6d %6d  %-12s %s\n", start[i], start[i + 1] - start[i], name[i], job[i]
    }
}
