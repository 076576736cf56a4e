# Reads what `gcov --stdout` prints, and reports the lines of hive.h that ran, by section. It copies
# that file's part to `listing`, and fails if under `least` percent ran.

BEGIN { FS = ":" }

function report(name, ran_lines, all_lines) {
    printf "%-12s %6d of %6d lines %6.1f%%\n", name, ran_lines, all_lines, 100 * ran_lines / all_lines
}

$2 + 0 == 0 && $3 == "Source" { in_header = $4 ~ /(^|\/)hive\.h$/ }

!in_header { next }

{ print >listing }

$3 ~ /^\/\/ >>/ { sections[++section_count] = substr($3, 6) }

# A count, or ##### for none. A line that several functions share is printed again for each.
$1 ~ /^ *([0-9]+\*?|#####)$/ && !seen[$2 + 0]++ {
    lines[section_count]++
    total++
    if ($1 !~ /#/) {
        ran[section_count]++
        total_ran++
    }
}

END {
    if (!total) {
        print "coverage: there are no counts for hive.h"
        exit 1
    }
    for (i = 1; i <= section_count; i++) {
        if (lines[i]) {
            report(sections[i], ran[i], lines[i])
        }
    }
    report("hive.h", total_ran, total)
    if (100 * total_ran < least * total) {
        printf "coverage: that is under %d%%; ##### marks the rest in %s\n", least, listing
        exit 1
    }
}
