// The ledger of a simulated run: every model that a step has made, and all that happened to each
// peer. It knows nothing of the library's own accounts, so that the oracles can check those.
//
// A version is a model between two steps. Versions form trees, with a root for each origin. A model
// is recognised by its marks, a few of its own weights that training changes at random. A process
// is one peer, from its start to its end. Times and work are in microseconds.

#ifndef LEDGER_H
#define LEDGER_H

enum {
    LEDGER_MARKS = 8,
    LEDGER_NO_MARK = LEDGER_MARKS,
    LEDGER_FEW_STEPS = 8 // the most that "a few steps" can mean
};

typedef struct {
    float values[LEDGER_MARKS];
    size_t hidden; // under overlap, a peer's own mark has changes that the run lacks so far
} ledger_marks;

typedef struct ledger_version {
    struct ledger_version *older; // in the list of all
    const struct ledger_version *parent;
    struct ledger_version *root;
    size_t number;
    size_t depth;
    uint64_t step; // as the library numbers it
    ledger_marks marks;

    // The step that made it. Its work is known only within bounds: see ledger_add_step.
    size_t peers;
    int64_t made_at;
    int64_t duration;
    int64_t least_work;
    int64_t most_work;

    // Only in a root.
    const char *name;
    bool from_file;
    bool resumed;    // a peer has started from one of its checkpoints
    float fixed;     // the value of a weight that no training changes
    int64_t counter; // and that of such a buffer
} ledger_version;

typedef struct {
    size_t number;
    size_t peer;
    const ledger_version *held;
    size_t steps;
    int64_t held_since;
    int64_t paused; // since then
    bool faulty;    // a fault has made it a bad peer, to which the promises owe less
} ledger_process;

typedef enum {
    LEDGER_FAULT, // a note of what the world does, for the reader
    LEDGER_OPEN,  // it starts with `to`
    LEDGER_STEP,  // it took part in the step that made `to`, and held `from` before
    LEDGER_LOAD,  // its model `from` was replaced by `to`
    LEDGER_JOIN,  // it joined a federation with `to`, while `from` was the best on offer
    LEDGER_SAVE,  // it saved `to` over a file that held `from`, or nothing
    LEDGER_WAIT,  // a call has had no answer for over 10 s
    LEDGER_INFO,
    LEDGER_WARNING,
    LEDGER_ERROR, // after which it calls again
    LEDGER_LEAVE, // an error has ended it; it held `from`, and the best of the others `to`
    LEDGER_STOP
} ledger_event;

typedef struct {
    ledger_event event;
    int64_t at;
    ledger_process process; // as it was then
    bool many_faults;       // several faults were under way at once
    const ledger_version *from;
    const ledger_version *to;
    const ledger_version *at_path; // after a save
    const ledger_version *beside;  // in the file that the save has added
    double largest;                // among the peer's weights, after a step or a load
    double displacement;           // of the fixed weight from its origin's value, likewise
    int64_t credit; // of a load: the work that those who hold `to` have put into their next step
    size_t first;   // of a wait: the first entry since a call last succeeded
    hive_status status;
    char text[256];
} ledger_entry;

typedef struct {
    const sim_world *clock;
    bool mixes; // a federation: each peer has a line of its own, and rounds mix the lines
    bool many_faults;
    ledger_version *newest;
    ledger_entry *entries;
    size_t count;
    size_t capacity;
    size_t processes;
} test_ledger;

static void ledger_free(test_ledger *ledger) {
    while (ledger->newest) {
        ledger_version *version = ledger->newest;
        ledger->newest = version->older;
        free(version);
    }
    free(ledger->entries);
}

// -- Versions --

static ledger_version *ledger_add_version(test_ledger *ledger, uint64_t step, ledger_marks marks) {
    ledger_version *version = sim_allocate(sizeof *version);
    version->older = ledger->newest;
    version->root = version;
    version->number = ledger->newest ? ledger->newest->number + 1 : 1;
    version->step = step;
    version->marks = marks;
    version->made_at = sim_now(ledger->clock);
    ledger->newest = version;
    return version;
}

// A step that took longer than the one before may have waited for a lost peer, and the promises
// leave open whether that is work, and whether a server is one of the peers. Hence the two bounds.
// `earliest` is when the oldest process that could have taken part began.
static ledger_version *ledger_add_step(test_ledger *ledger, const ledger_version *parent,
                                       uint64_t step, ledger_marks marks, size_t least_peers,
                                       size_t most_peers, int64_t earliest) {
    ledger_version *version = ledger_add_version(ledger, step, marks);
    version->parent = parent;
    version->root = parent->root;
    version->depth = parent->depth + 1;
    version->peers = least_peers;
    version->duration = version->made_at - HIVEI_MAX(parent->made_at, earliest);
    // Two long steps in a row may still be two pauses.
    int64_t usual = parent->depth > 1 ? HIVEI_MIN(parent->duration, parent->parent->duration)
                                      : parent->duration;
    version->least_work = (int64_t)least_peers * HIVEI_MIN(version->duration, usual);
    version->most_work = (int64_t)most_peers * version->duration;
    return version;
}

// A peer's own pause counts as no more than a few usual steps.
static void ledger_discount_pause(ledger_version *version, int64_t paused) {
    int64_t excess =
        HIVEI_MIN(paused, version->duration) - LEDGER_FEW_STEPS * version->parent->duration;
    version->most_work = HIVEI_MAX(version->most_work - HIVEI_MAX(excess, 0), version->least_work);
}

static bool ledger_marks_match(const ledger_marks *left, const ledger_marks *right) {
    for (size_t i = 0; i < LEDGER_MARKS; i++) {
        if (i != left->hidden && i != right->hidden && left->values[i] != right->values[i]) {
            return false;
        }
    }
    return true;
}

#define LEDGER_ANY_STEP UINT64_MAX

// The newest version with these marks, or NULL. It learns a mark that it had not seen.
static ledger_version *ledger_find(test_ledger *ledger, ledger_marks marks, uint64_t step) {
    ledger_version *version = ledger->newest;
    while (version && !((step == LEDGER_ANY_STEP || step == version->step) &&
                        ledger_marks_match(&marks, &version->marks))) {
        version = version->older;
    }
    size_t hidden = version ? version->marks.hidden : LEDGER_NO_MARK;
    if (hidden != LEDGER_NO_MARK && hidden != marks.hidden) {
        version->marks.values[hidden] = marks.values[hidden];
        version->marks.hidden = LEDGER_NO_MARK;
    }
    return version;
}

static const ledger_version *ledger_numbered(const test_ledger *ledger, size_t number) {
    const ledger_version *version = ledger->newest;
    while (version && version->number != number) {
        version = version->older;
    }
    return version;
}

// The last version that both come from, or NULL if their origins differ.
static const ledger_version *ledger_fork(const ledger_version *left, const ledger_version *right) {
    while (left && right && left != right) {
        if (left->depth > right->depth) {
            left = left->parent;
        } else {
            right = right->parent;
        }
    }
    return left == right ? left : NULL;
}

// Whether `other` surely holds work that `model` lacks. Where lines mix, a model of the same origin
// may have taken in any that is older.
static bool ledger_lacks(const test_ledger *ledger, const ledger_version *model,
                         const ledger_version *other) {
    if (ledger->mixes && model->root == other->root) {
        return model->made_at < other->made_at && model->step + 1 < other->step;
    }
    return other->parent && ledger_fork(model, other) != other;
}

// Whether `left` has more work behind it beyond doubt. Peers time their steps at other moments than
// the ledger does, and go on while they meet, so it must lead by a quarter and two seconds.
// `credit` is more work for `right`.
static bool ledger_leads(const ledger_version *left, const ledger_version *right, int64_t credit) {
    const ledger_version *fork = ledger_fork(left, right);
    int64_t least = 0;
    int64_t most = credit;
    for (; left != fork; left = left->parent) {
        least += left->least_work;
    }
    for (; right != fork; right = right->parent) {
        most += right->most_work;
    }
    return least > most + most / 4 + 2 * HIVEI_SECOND;
}

static bool ledger_outweighs(const ledger_version *left, const ledger_version *right) {
    return ledger_leads(left, right, 0);
}

// -- Entries --

// To be filled in before the next is added. `process` may be NULL.
static ledger_entry *ledger_add(test_ledger *ledger, ledger_event event,
                                const ledger_process *process) {
    if (ledger->count == ledger->capacity) {
        ledger->capacity = 2 * ledger->capacity + 256;
        ledger_entry *entries = realloc(ledger->entries, ledger->capacity * sizeof *entries);
        SIM_REQUIRE(entries != NULL, "out of memory");
        ledger->entries = entries;
    }
    ledger_entry *entry = &ledger->entries[ledger->count++];
    *entry = (ledger_entry){
        .event = event, .at = sim_now(ledger->clock), .many_faults = ledger->many_faults};
    if (process) {
        entry->process = *process;
    }
    return entry;
}

static ledger_entry *ledger_add_text(test_ledger *ledger, ledger_event event,
                                     const ledger_process *process, const char *text) {
    ledger_entry *entry = ledger_add(ledger, event, process);
    snprintf(entry->text, sizeof entry->text, "%s", text);
    return entry;
}

// The first such entry of a process, from index `first` on, whose text holds `words`. NULL if none.
static const ledger_entry *ledger_search(const test_ledger *ledger, size_t first, size_t process,
                                         ledger_event event, const char *words) {
    for (size_t i = first; i < ledger->count; i++) {
        const ledger_entry *entry = &ledger->entries[i];
        if (entry->process.number == process && entry->event == event &&
            strstr(entry->text, words)) {
            return entry;
        }
    }
    return NULL;
}

static size_t ledger_index(const test_ledger *ledger, const ledger_entry *entry) {
    return (size_t)(entry - ledger->entries);
}

// The index at which the entry's process came to hold the model that it had before this entry.
static size_t ledger_last_change(const test_ledger *ledger, const ledger_entry *entry) {
    size_t index = ledger_index(ledger, entry);
    while (index-- > 0) {
        const ledger_entry *earlier = &ledger->entries[index];
        bool changes = earlier->event >= LEDGER_OPEN && earlier->event <= LEDGER_LOAD;
        if (changes && earlier->process.number == entry->process.number) {
            return index;
        }
    }
    return 0;
}

// How many of the steps behind `entry->from` that `entry->to` lacks were taken by the entry's
// process.
static size_t ledger_own_steps_lost(const test_ledger *ledger, const ledger_entry *entry) {
    size_t lost = 0;
    for (size_t i = 0; i < ledger_index(ledger, entry); i++) {
        const ledger_entry *earlier = &ledger->entries[i];
        lost += earlier->event == LEDGER_STEP && earlier->process.number == entry->process.number &&
                ledger_fork(earlier->to, entry->from) == earlier->to &&
                ledger_lacks(ledger, entry->to, earlier->to);
    }
    return lost;
}

// -- Printing --

static double ledger_seconds(int64_t time) {
    return (double)time / HIVEI_SECOND;
}

static void ledger_print_version(const char *label, const ledger_version *version) {
    if (version) {
        printf(" %s #%zu (origin #%zu, step %llu, peers %zu)", label, version->number,
               version->root->number, (unsigned long long)version->step, version->peers);
    }
}

static void ledger_print(const test_ledger *ledger) {
    static const char *const events[] = {"",     "open", "step",    "load",  "join",  "save",
                                         "wait", "info", "warning", "error", "leave", "stop"};
    for (size_t i = 0; i < ledger->count; i++) {
        const ledger_entry *entry = &ledger->entries[i];
        printf("%10.3f", ledger_seconds(entry->at));
        if (entry->event != LEDGER_FAULT) {
            printf(" peer %zu %s", entry->process.peer, events[entry->event]);
        }
        bool plain = entry->event == LEDGER_STEP && entry->to->parent == entry->from;
        ledger_print_version("from", plain ? NULL : entry->from);
        ledger_print_version("to", entry->to);
        ledger_print_version("at the path", entry->at_path);
        ledger_print_version("beside it", entry->beside);
        printf(" %s\n", entry->text);
    }
}

#endif // LEDGER_H
