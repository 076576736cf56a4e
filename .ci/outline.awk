# Prints hive.h with each function reduced to its declaration. It relies on clang-format's layout.

in_body {
    in_body = $0 != "}"
    next
}

# A macro can take a block as an argument. That stays whole.
/\), \{$/, /^ *\}\)$/ {
    print
    next
}

{
    in_body = !/^ *\/\// && sub(/\) \{$/, ");")
    print
}
