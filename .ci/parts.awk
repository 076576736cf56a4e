# Checks that no part of hive.h uses the fields of another part's structs, other than those that the
# other's banner lists after "Open structs:", and that no struct holds one of a later part. Its
# inputs are hive.h, and clang's dump of its syntax tree.

function complain(message) {
    if (!(message in said)) {
        print "hive.h: " message
    }
    said[message] = failed = 1
}

function first_name(text) {
    return match(text, /hivei?_[a-z0-9_]+/) ? substr(text, RSTART, RLENGTH) : ""
}

FILENAME == ARGV[1] && /^\/\/ PART / { part[++current] = substr($3, 1, length($3) - 1) }
FILENAME == ARGV[1] && current {
    in_list = /^\/\/ Open structs:/ || (in_list && /^\/\/ [ a-z]/)
    for (i = 2; in_list && i <= NF; i++) {
        is_open[first_name($i)] = 1
    }
    if (/^(typedef )?struct hivei?_[a-z0-9_]+ \{|^\} hivei_[a-z0-9_]+;/) {
        home[first_name($0)] = current
    } else if (/^[A-Za-z]/ && match($0, /hivei?_[a-z0-9_]+\(/)) {
        home[substr($0, RSTART, RLENGTH - 1) "()"] = current
    }
}
FILENAME == ARGV[1] { next }

# A struct with no tag is named by the typedef that follows its fields.
/^[|`]-/ {
    declared = first_name($0)
    user = /^..FunctionDecl/ ? declared "()" : ""
    if (/^..RecordDecl/) {
        name[++record] = declared
    } else if (/^..TypedefDecl/ && name[record] == "") {
        name[record] = declared
    }
}

/-FieldDecl 0x/ && !user {
    match($0, /0x[0-9a-f]+/)
    field = substr($0, RSTART, RLENGTH)
    record_of[field] = record
    type_of[field] = first_name(substr($0, index($0, "'")))
}

/-MemberExpr 0x/ && user in home {
    owner = name[record_of[$NF]]
    if (owner in home && home[owner] != home[user] && !(owner in is_open)) {
        complain(user " of " part[home[user]] " reads " owner " of " part[home[owner]])
    }
    if (owner in home && home[owner] != home[user]) {
        is_used[owner] = 1
    }
}

END {
    for (field in record_of) {
        owner = name[record_of[field]]
        held = type_of[field]
        if (owner in home && held in home && home[held] > home[owner]) {
            complain(owner " of " part[home[owner]] " holds " held " of " part[home[held]])
        }
    }
    for (owner in is_open) {
        if (owner != "" && !(owner in is_used)) {
            complain(owner " is listed as open, but no other part reads it")
        }
    }
    exit failed || !record
}
